// The yardstick for memory: two threads read a 2 GB buffer on huge pages. Prints GB/s for each line of its input.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define BYTES (2ul << 30)
#define THREADS 2
#define REPEATS 8

// A vector that is wider than the registers would be copied through the stack.
typedef uint64_t Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
static volatile uint64_t sink;

static void *read_part(void *start) {
    Vector sum = {0};
    for (int repeat = 0; repeat < REPEATS; repeat++)
        for (const volatile Vector *at = start, *end = at + BYTES / THREADS / sizeof *at; at < end; at++) sum += *at;
    for (size_t lane = 0; lane < sizeof sum / 8; lane++) sink += sum[lane];
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(void) {
    char *buffer = aligned_alloc(2 << 20, BYTES), line[16];
    madvise(buffer, BYTES, MADV_HUGEPAGE);
    memset(buffer, 1, BYTES);
    while (fgets(line, sizeof line, stdin)) {
        pthread_t threads[THREADS];
        double started = now();
        for (int index = 0; index < THREADS; index++)
            pthread_create(&threads[index], NULL, read_part, buffer + index * (BYTES / THREADS));
        for (int index = 0; index < THREADS; index++) pthread_join(threads[index], NULL);
        printf("%f\n", REPEATS * BYTES / (now() - started) / 1e9);
        fflush(stdout);
    }
}
