/* What the machine allows: `bare SOCKET RANKS` forks ranks that share one segment of memory. They
 * check nothing, never sleep, and would wait for ever for a rank that has died. */
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "method.h"
#include "ranks.h"

enum { SLOTS = 8, SLOT_FLOATS = 16384, SMALL_FLOATS = 2048 };

/* The first values share a cache line with the number of the turn that wrote them. */
struct slot {
    _Alignas(128) atomic_long turn;
    float values[SLOT_FLOATS];
};

/* For each writer, a ring of slots for each reader. Its own is for what all are to read. */
static struct slot (*slots)[MAX_RANKS][SLOTS];
static long turn;

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void put(int reader, const float *values, size_t length) {
    struct slot *slot = &slots[rank][reader][turn % SLOTS];
    memcpy(slot->values, values, length * sizeof(float));
    atomic_store_explicit(&slot->turn, turn, memory_order_release);
}

static const float *take(int writer, int reader) {
    struct slot *slot = &slots[writer][reader][turn % SLOTS];
    while (atomic_load_explicit(&slot->turn, memory_order_acquire) != turn)
        if (is_crowded) sched_yield();
    return slot->values;
}

static void add_others(float *restrict sums, size_t length, int is_for_all) {
    for (int other = 0; other < ranks; other++) {
        if (other == rank) continue;
        const float *restrict values = take(other, is_for_all ? other : rank);
        for (size_t i = 0; i < length; i++) sums[i] += values[i];
    }
}

/* Gathers `length` values from the start of every part. */
static void share(float *parts, size_t part_length, size_t length) {
    put(rank, parts + rank * part_length, length);
    for (int other = 0; other < ranks; other++)
        if (other != rank)
            memcpy(parts + other * part_length, take(other, other), length * sizeof(float));
}

static void all_reduce(float *data, size_t length) {
    if (length <= SMALL_FLOATS) {
        turn++;
        put(rank, data, length);
        add_others(data, length, 1);
        return;
    }
    size_t part_length = length / ranks;
    for (size_t done = 0; done < part_length; done += SLOT_FLOATS) {
        size_t count = least(SLOT_FLOATS, part_length - done);
        turn++;
        for (int other = 0; other < ranks; other++)
            if (other != rank) put(other, data + other * part_length + done, count);
        add_others(data + rank * part_length + done, count, 0);
        share(data + done, part_length, count);
    }
}

static void all_gather(const float *part, size_t part_length, float *all) {
    for (size_t done = 0; done < part_length; done += SLOT_FLOATS) {
        size_t count = least(SLOT_FLOATS, part_length - done);
        turn++;
        memcpy(all + rank * part_length + done, part + done, count * sizeof(float));
        share(all + done, part_length, count);
    }
}

static void broadcast(float *data, size_t length, int root) {
    for (size_t done = 0; done < length; done += SLOT_FLOATS) {
        size_t count = least(SLOT_FLOATS, length - done);
        /* Meeting twice a lap keeps the root from overwriting a slot that is still unread. */
        if (++turn % (SLOTS / 2) == 0) {
            share(data, 0, 0);
            turn++;
        }
        if (rank == root) put(root, data + done, count);
        else memcpy(data + done, take(root, root), count * sizeof(float));
    }
}

int main(int argc, char **argv) {
    if (argc != 3) errx(2, "usage: bare SOCKET RANKS");
    ranks = atoi(argv[2]);
    slots = mmap(NULL, MAX_RANKS * sizeof *slots, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (slots == MAP_FAILED) err(1, "mapping the segment");
    fork_ranks();
    serve(&(struct library){rank, ranks, all_reduce, broadcast, all_gather}, argv[1]);
    while (wait(NULL) > 0) {}
}
