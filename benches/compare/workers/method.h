/* The timed work, for libraries called from C. README.md beside this file specifies it. */
#pragma once

#include <stddef.h>

/* One rank of a group. Lengths count floats. A call that fails ends the process. */
struct library {
    int rank;
    int world_size;
    void (*all_reduce)(float *data, size_t length);
    void (*broadcast)(float *data, size_t length, int root);
    void (*all_gather)(const float *part, size_t part_length, float *all);
};

/* Carries out the harness's orders until it closes the socket. */
void serve(const struct library *library, const char *socket_path);
