// Serves a build of the kernels to guest.py, which is on the other side of the emulator.
//
//   guest LIBRARY DESCRIPTOR ADDRESS SIZE
//
// It maps the file at that address, as Python has. Then it answers each line of its input with one number:
//
//   address NAME      the symbol's address
//   int NAME          the value of an int
//   call NAME A B C   what is left in the register of the function's result
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static void fail(const char *reason) {
    fprintf(stderr, "guest: %s\n", reason);
    exit(1);
}

int main(int count, char **arguments) {
    if (count != 5) fail("it takes four arguments");
    void *library = dlopen(arguments[1], RTLD_NOW), *address = (void *)atol(arguments[3]);
    if (!library) fail(dlerror());
    if (mmap(address, atol(arguments[4]), PROT_READ | PROT_WRITE, MAP_SHARED, atoi(arguments[2]), 0) != address)
        fail("the shared memory's address is taken");
    for (char line[256]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        char verb[16], name[64];
        long a = 0, b = 0, c = 0;
        if (sscanf(line, "%15s %63s %ld %ld %ld", verb, name, &a, &b, &c) < 2) fail(line);
        void *symbol = dlsym(library, name);
        if (!symbol) fail(dlerror());
        if (strcmp(verb, "call") == 0)
            printf("%ld\n", ((long (*)(long, long, long))symbol)(a, b, c));
        else
            printf("%ld\n", strcmp(verb, "int") == 0 ? *(int *)symbol : (long)symbol);
    }
}
