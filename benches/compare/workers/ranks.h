/* Starts the ranks of a bare loop. It needs _GNU_SOURCE. */
#pragma once

#include <err.h>
#include <sched.h>
#include <unistd.h>

enum { MAX_RANKS = 8 };

static int rank, ranks, is_crowded;

/* Returns once in each rank, bound to a core. Neighbours share one if there are too few. */
static void fork_ranks(void) {
    cpu_set_t allowed, own;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) err(1, "reading the affinity");
    int cores = CPU_COUNT(&allowed);
    is_crowded = ranks > cores;
    for (int other = 1; other < ranks && rank == 0; other++)
        if (fork() == 0) rank = other;

    int place = is_crowded ? rank * cores / ranks : rank;
    CPU_ZERO(&own);
    for (int core = 0, index = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed) && index++ == place) CPU_SET(core, &own);
    sched_setaffinity(0, sizeof own, &own);
}
