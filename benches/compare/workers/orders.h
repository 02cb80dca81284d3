/* How a worker in C talks to the harness. README.md beside this file specifies the exchange. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <time.h>

/* Makes `calls` calls on buffers of `length` floats, and returns the nanoseconds that they took. */
typedef int64_t burst_function(const void *context, const char *name, size_t length, int calls);

/* Carries out the harness's orders until it closes the socket. `burst` is given `context`. */
void take_orders(const char *socket_path, int rank, int world_size, burst_function *burst,
                 const void *context);

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}
