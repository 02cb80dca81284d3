#include "method.h"

#include <err.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "orders.h"

enum { PERIOD = 1021 };

/* The values first + step * (index % PERIOD). */
struct ramp {
    float first, step;
};

static struct ramp ramp_of_rank(int rank) { return (struct ramp){rank + 1, 1}; }

static size_t at_most_a_period(size_t length) { return length < PERIOD ? length : PERIOD; }

static void fill(float *values, size_t length, struct ramp ramp) {
    for (size_t i = 0; i < at_most_a_period(length); i++) values[i] = ramp.first + ramp.step * i;
    for (size_t i = PERIOD; i < length; i += PERIOD)
        memcpy(values + i, values, at_most_a_period(length - i) * sizeof(float));
}

static void check(const float *values, size_t length, struct ramp ramp) {
    float period[PERIOD];
    fill(period, at_most_a_period(length), ramp);
    for (size_t i = 0; i < length; i += PERIOD)
        if (memcmp(values + i, period, at_most_a_period(length - i) * sizeof(float)) != 0)
            errx(1, "wrong result");
}

/* Keeps its capacity from order to order, so that no timed call meets a new page. */
struct buffer {
    float *values;
    size_t capacity;
};

static struct buffer data_buffer, part_buffer;

static float *filled(struct buffer *buffer, size_t length, struct ramp ramp) {
    if (buffer->capacity < length) {
        *buffer = (struct buffer){realloc(buffer->values, length * sizeof(float)), length};
        if (!buffer->values) err(1, "allocating %zu floats", length);
    }
    fill(buffer->values, length, ramp);
    return buffer->values;
}

static void wait_for_all(const struct library *library) {
    float zeros[library->world_size];
    memset(zeros, 0, sizeof zeros);
    library->all_reduce(zeros, library->world_size);
}

static int64_t start(const struct library *library) {
    wait_for_all(library);
    return now_ns();
}

static int64_t stop(const struct library *library, int64_t start_ns) {
    int64_t elapsed_ns = now_ns() - start_ns;
    wait_for_all(library);
    return elapsed_ns;
}

static int64_t all_reduce_burst(const struct library *library, size_t length, int calls) {
    float *data = filled(&data_buffer, length, ramp_of_rank(library->rank));

    int64_t start_ns = start(library);
    for (int call = 0; call < calls; call++) library->all_reduce(data, length);
    int64_t elapsed_ns = stop(library, start_ns);

    float step = 1;
    for (int call = 0; call < calls; call++) step *= library->world_size;
    check(data, length, (struct ramp){step * (library->world_size + 1) / 2, step});
    return elapsed_ns;
}

static int64_t broadcast_burst(const struct library *library, size_t length, int calls) {
    float *data = filled(&data_buffer, length, ramp_of_rank(library->rank));

    int64_t start_ns = start(library);
    for (int call = 0; call < calls; call++) {
        int root = call % library->world_size;
        if (library->rank == root) data[0] += 1;
        library->broadcast(data, length, root);
    }
    int64_t elapsed_ns = stop(library, start_ns);

    data[0] -= calls;
    check(data, length, ramp_of_rank(0));
    return elapsed_ns;
}

static int64_t all_gather_burst(const struct library *library, size_t length, int calls) {
    size_t part_length = length / library->world_size;
    float *part = filled(&part_buffer, part_length, ramp_of_rank(library->rank));
    float *all = filled(&data_buffer, length, (struct ramp){0, 0});

    int64_t start_ns = start(library);
    for (int call = 0; call < calls; call++) {
        part[0] += 1;
        library->all_gather(part, part_length, all);
    }
    int64_t elapsed_ns = stop(library, start_ns);

    for (int rank = 0; rank < library->world_size; rank++) {
        float *gathered = all + rank * part_length;
        gathered[0] -= calls;
        check(gathered, part_length, ramp_of_rank(rank));
    }
    return elapsed_ns;
}

static int64_t burst(const void *library, const char *collective, size_t length, int calls) {
    if (strcmp(collective, "all_reduce") == 0) return all_reduce_burst(library, length, calls);
    if (strcmp(collective, "broadcast") == 0) return broadcast_burst(library, length, calls);
    if (strcmp(collective, "all_gather") == 0) return all_gather_burst(library, length, calls);
    errx(1, "unknown collective: %s", collective);
}

void serve(const struct library *library, const char *socket_path) {
    take_orders(socket_path, library->rank, library->world_size, burst, library);
}
