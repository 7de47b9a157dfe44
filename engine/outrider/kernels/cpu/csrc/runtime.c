// Replays a list of recorded calls on a pool of threads.
//
// There are no barriers, only tasks to claim: when the system takes a core away from one thread, the others do its
// share. Each thread starts on its own contiguous range of tasks, which keeps its reads of the weights sequential.
//
// Every atomic operation is sequentially consistent, which Arm needs. Claiming a task makes the job and its inputs
// visible, and counting it as finished does so for its results. A thread that goes to sleep and one that posts a job
// each write before they read what the other wrote, so one of them sees the other.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "simd.h"

#define MAX_THREADS 256
#define SPINS_BEFORE_YIELD 256
#define SPINS_BEFORE_SLEEP 4096 // about a millisecond, which bridges the gap between two draft passes

// A range's next task in its low half, and its end in its high half.
static struct {
    _Alignas(64) _Atomic uint64_t bounds;
} ranges[MAX_THREADS];

// Read only after a task is claimed: it cannot change until that task is counted as finished.
static struct {
    Task *task;
    const Call *call;
    const Batch *batch;
} job;

static _Alignas(64) _Atomic int64_t unfinished;
static _Alignas(64) _Atomic uint64_t jobs_posted;
static _Atomic int num_sleeping, num_threads;
static pthread_mutex_t sleep_lock = PTHREAD_MUTEX_INITIALIZER, pool_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t job_posted = PTHREAD_COND_INITIALIZER;

static void relax(int spins) { spins < SPINS_BEFORE_YIELD ? pause_briefly() : (void)sched_yield(); }

static void run_tasks(int thread) {
    for (int offset = 0, count = num_threads; offset < count; offset++) {
        _Atomic uint64_t *range = &ranges[(thread + offset) % count].bounds;
        int64_t finished = 0;
        for (uint64_t bounds = *range; (uint32_t)bounds < bounds >> 32;) {
            // The owner takes tasks from the front and thieves from the back.
            uint64_t rest = offset == 0 ? bounds + 1 : bounds - (1ull << 32);
            if (!atomic_compare_exchange_weak(range, &bounds, rest)) continue;
            job.task(job.call, job.batch, offset == 0 ? (uint32_t)bounds : rest >> 32, thread);
            finished++;
            bounds = rest;
        }
        if (finished) unfinished -= finished;
    }
}

static void *work(void *thread) {
    for (uint64_t seen = 0;;) {
        for (int spins = 0; jobs_posted == seen && spins < SPINS_BEFORE_SLEEP; spins++) relax(spins);
        if (jobs_posted == seen) {
            pthread_mutex_lock(&sleep_lock);
            num_sleeping++;
            while (jobs_posted == seen) pthread_cond_wait(&job_posted, &sleep_lock);
            num_sleeping--;
            pthread_mutex_unlock(&sleep_lock);
        }
        seen = jobs_posted;
        run_tasks((intptr_t)thread);
    }
    return NULL;
}

void parallel_for(Task *task, const Call *call, const Batch *batch, int64_t count) {
    if (count <= 1) {
        if (count) task(call, batch, 0, 0);
        return;
    }
    job.task = task, job.call = call, job.batch = batch;
    unfinished = count;
    for (int thread = 0, threads = num_threads; thread < threads; thread++)
        ranges[thread].bounds = (uint64_t)(count * (thread + 1) / threads) << 32 | count * thread / threads;
    jobs_posted++;
    if (num_sleeping) {
        pthread_mutex_lock(&sleep_lock);
        pthread_cond_broadcast(&job_posted);
        pthread_mutex_unlock(&sleep_lock);
    }
    run_tasks(0);
    for (int spins = 0; unfinished; spins = MIN(spins + 1, SPINS_BEFORE_YIELD)) relax(spins);
}

EXPORT void replay(const Call *calls, int64_t count, const Batch *batch) {
    pthread_mutex_lock(&pool_lock);
    for (int64_t index = 0; index < count; index++) calls[index].kernel(&calls[index], batch);
    pthread_mutex_unlock(&pool_lock);
}

// The first call sizes the pool for the life of the process. Returns its size, counting the calling thread.
EXPORT int start_threads(int wanted) {
    pthread_mutex_lock(&pool_lock);
    if (num_threads == 0) {
        pthread_t worker;
        for (num_threads = 1; num_threads < MIN(wanted, MAX_THREADS); num_threads++)
            if (pthread_create(&worker, NULL, work, (void *)(intptr_t)num_threads) != 0) break;
    }
    pthread_mutex_unlock(&pool_lock);
    return num_threads;
}

EXPORT const int panel_width = PANEL, tile_rows = TILE_ROWS;

// The one function that may be called before the CPU is known to have this build's instructions.
EXPORT BASELINE bool is_supported(void) { return has_instructions(); }
