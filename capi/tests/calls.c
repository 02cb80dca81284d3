// Every call, with results that are known by formula.
#include "expect.h"

#define CHECK_TYPE(type, datatype, minus_one_is_least)                          \
    do {                                                                        \
        type ours[2] = {(type)(rank - 1), (type)rank}, least[2];                \
        OK(allhands_all_reduce(ours, least, 2, datatype, ALLHANDS_MIN, comm));  \
        EXPECT(least[0] == (type)(minus_one_is_least ? -1 : 0) && least[1] == 0); \
    } while (0)

static void types_and_operators(void) {
    CHECK_TYPE(int8_t, ALLHANDS_INT8, 1);
    CHECK_TYPE(int16_t, ALLHANDS_INT16, 1);
    CHECK_TYPE(int32_t, ALLHANDS_INT32, 1);
    CHECK_TYPE(int64_t, ALLHANDS_INT64, 1);
    CHECK_TYPE(uint8_t, ALLHANDS_UINT8, 0);
    CHECK_TYPE(uint16_t, ALLHANDS_UINT16, 0);
    CHECK_TYPE(uint32_t, ALLHANDS_UINT32, 0);
    CHECK_TYPE(uint64_t, ALLHANDS_UINT64, 0);
    CHECK_TYPE(float, ALLHANDS_FLOAT32, 1);
    CHECK_TYPE(double, ALLHANDS_FLOAT64, 1);

    // The bits of 1 and of 3.
    uint16_t half = 0x3c00, brain = 0x3f80;
    OK(allhands_all_reduce(&half, &half, 1, ALLHANDS_FLOAT16, ALLHANDS_SUM, comm));
    OK(allhands_all_reduce(&brain, &brain, 1, ALLHANDS_BFLOAT16, ALLHANDS_SUM, comm));
    EXPECT(half == 0x4200 && brain == 0x4040);

    const int cases[][2] = {{ALLHANDS_SUM, 19}, {ALLHANDS_PROD, 165}, {ALLHANDS_MIN, 3}, {ALLHANDS_MAX, 11},
                            {ALLHANDS_BAND, 1}, {ALLHANDS_BOR, 15},   {ALLHANDS_BXOR, 13}};
    for (int index = 0; index < 7; index++) {
        int ours = (int[]){3, 5, 11}[rank], result;
        OK(allhands_all_reduce(&ours, &result, 1, INT, cases[index][0], comm));
        EXPECT(result == cases[index][1]);
    }
    double mean = rank;
    OK(allhands_all_reduce(&mean, &mean, 1, ALLHANDS_FLOAT64, ALLHANDS_AVG, comm));
    EXPECT(mean == 1);
}

// Makes a collective in its blocking form, or starts it and then waits for it.
static int is_started;
#define MAKE(name, ...)                                              \
    do {                                                             \
        allhands_request_t request;                                  \
        if (is_started) OK(allhands_i##name(__VA_ARGS__, &request)); \
        OK(is_started ? allhands_wait(&request, NULL) : allhands_##name(__VA_ARGS__)); \
    } while (0)

static void reductions(void) {
    // Constant, so that a write to it would crash.
    static const int inputs[3][3] = {{1, 2, 3}, {10, 20, 30}, {100, 200, 300}};
    int result[3];
    MAKE(reduce, inputs[rank], rank == 1 ? result : NULL, 3, INT, ALLHANDS_SUM, 1, comm);
    if (rank == 1) HOLDS(result, 111, 222, 333);
    MAKE(reduce_scatter, inputs[rank], result, 1, INT, ALLHANDS_SUM, comm);
    HOLDS(result, 111 * (rank + 1));
    MAKE(scan, inputs[rank], result, 1, INT, ALLHANDS_SUM, comm);
    HOLDS(result, (int[]){1, 11, 111}[rank]);
    MAKE(exscan, inputs[rank], result, 1, INT, ALLHANDS_SUM, comm);
    HOLDS(result, (int[]){0, 1, 11}[rank]);
    MAKE(broadcast, rank == 2 ? (void *)inputs[2] : result, 3, INT, 2, comm);
    if (rank != 2) HOLDS(result, 100, 200, 300);
    MAKE(all_reduce, NULL, NULL, 0, INT, ALLHANDS_SUM, comm);

    size_t count = 1 << 20;
    float *values = malloc(count * sizeof *values), *residual = calloc(count, sizeof *residual);
    for (size_t index = 0; index < count; index++) values[index] = index % 7;
    MAKE(all_reduce, values, values, count, ALLHANDS_FLOAT32, ALLHANDS_SUM, comm);
    OK(allhands_all_reduce_compressed(values, residual, count, ALLHANDS_COMPRESS_BF16, comm));
    for (size_t index = 0; index < count; index++) EXPECT(values[index] == index % 7 * 9);
    free(values);
    free(residual);
}

static void equal_parts(void) {
    int all[3] = {0}, part = 0;
    all[rank] = rank + 5;
    MAKE(all_gather, all + rank, all, 1, INT, comm);
    HOLDS(all, 5, 6, 7);
    MAKE(scatter, rank == 1 ? all : NULL, &part, 1, INT, 1, comm);
    EXPECT(part == rank + 5);
    MAKE(gather, &rank, rank == 2 ? all : NULL, 1, INT, 2, comm);
    if (rank == 2) HOLDS(all, 0, 1, 2);
    int letters[3] = {10 * rank, 10 * rank + 1, 10 * rank + 2};
    MAKE(all_to_all, letters, letters, 1, INT, comm);
    HOLDS(letters, rank, 10 + rank, 20 + rank);
}

static void unequal_parts(void) {
    // Rank r has r elements, and the parts lie in reverse with a gap.
    const size_t counts[3] = {0, 1, 2}, displs[3] = {4, 3, 0};
    int ours[2] = {10 * rank, 10 * rank + 1}, all[4] = {-1, -1, -1, -1}, back[2];
    MAKE(all_gather_v, ours, rank, all, counts, displs, INT, comm);
    HOLDS(all, 20, 21, -1, 10);
    MAKE(scatter_v, rank ? NULL : all, rank ? NULL : counts, displs, back, rank, INT, 0, comm);
    EXPECT(!memcmp(back, ours, rank * sizeof(int)));
    MAKE(gather_v, ours, rank, rank ? NULL : all, rank ? NULL : counts, NULL, INT, 0, comm);
    if (rank == 0) HOLDS(all, 10, 20, 21);

    // Each rank sends r elements to rank r, all from the start of its buffer.
    const size_t starts[3] = {0}, expected[3] = {rank, rank, rank};
    int received[6];
    MAKE(all_to_all_v, ours, counts, starts, received, expected, NULL, INT, comm);
    if (rank == 1) HOLDS(received, 0, 10, 20);
    if (rank == 2) HOLDS(received, 0, 1, 10, 11, 20, 21);
}

static void messages(void) {
    // Too long to be sent before its receive.
    enum { LONG = 100000 };
    int *ours = calloc(LONG, sizeof(int)), *theirs = calloc(LONG + 1, sizeof(int));
    int next = (rank + 1) % 3, last = (rank + 2) % 3;
    allhands_status_t status;
    ours[LONG - 1] = rank + 1;
    theirs[LONG] = -1;
    OK(allhands_sendrecv(ours, LONG, INT, next, 7, theirs, LONG + 1, INT, last, 7, comm, &status));
    HOLDS(theirs + LONG - 1, last + 1, -1);
    EXPECT(status.source == last && status.tag == 7 && status.count == LONG);

    allhands_request_t sending, receiving;
    OK(allhands_irecv(theirs, LONG, INT, ALLHANDS_ANY_SOURCE, 8, comm, &receiving));
    OK(allhands_isend(ours, LONG, INT, last, 8, comm, &sending));
    OK(allhands_wait(&receiving, &status));
    OK(allhands_wait(&sending, NULL));
    EXPECT(!sending && !receiving && status.source == next && theirs[LONG - 1] == next + 1);

    OK(allhands_send(ours, rank, INT, next, 20 + rank, comm));
    OK(allhands_probe(last, ALLHANDS_ANY_TAG, comm, &status));
    EXPECT(status.tag == 20u + last && status.count == (size_t)last);
    OK(allhands_recv(theirs, status.count, INT, last, status.tag, comm, NULL));

    OK(allhands_sendrecv(ours, 1, INT, ALLHANDS_PROC_NULL, 0, theirs, 1, INT, ALLHANDS_PROC_NULL, 0, comm, &status));
    EXPECT(status.source == ALLHANDS_PROC_NULL && status.count == 0);
    free(ours);
    free(theirs);
}

static void requests(void) {
    int next = (rank + 1) % 3, last = (rank + 2) % 3, halo[2], sum = rank, index, flag;
    allhands_request_t all[6];
    allhands_status_t statuses[6];
    for (int step = 0; step < 100; step++) {
        int ours = 10 * step + rank;
        OK(allhands_irecv(halo, 1, INT, last, 0, comm, all));
        OK(allhands_irecv(halo + 1, 1, INT, next, 1, comm, all + 1));
        OK(allhands_isend(&ours, 1, INT, next, 0, comm, all + 2));
        OK(allhands_isend(&ours, 1, INT, last, 1, comm, all + 3));
        OK(allhands_irecv(halo, 1, INT, ALLHANDS_PROC_NULL, 0, comm, all + 4));
        all[5] = NULL;
        OK(allhands_waitall(6, all, step % 2 ? NULL : statuses));
        HOLDS(halo, 10 * step + last, 10 * step + next);
        EXPECT(!all[0] && !all[3] && statuses[1].source == next && statuses[1].tag == 1 && statuses[1].count == 1);
        EXPECT(statuses[2].source == ALLHANDS_PROC_NULL && statuses[5].source == ALLHANDS_PROC_NULL);
    }

    // No rank sends before the second sum, so only the first sum can finish.
    OK(allhands_irecv(halo, 1, INT, last, 2, comm, all));
    OK(allhands_iall_reduce(&sum, &sum, 1, INT, ALLHANDS_SUM, comm, all + 2));
    OK(allhands_test(all, &flag, NULL));
    OK(allhands_waitany(6, all, &index, NULL));
    EXPECT(!flag && all[0] && index == 2 && !all[2] && sum == 3);
    OK(allhands_iall_reduce(&sum, &sum, 1, INT, ALLHANDS_SUM, comm, all + 2));
    for (flag = 0; !flag;) OK(allhands_test(all + 2, &flag, NULL));
    OK(allhands_send(&sum, 1, INT, next, 2, comm));
    OK(allhands_waitany(6, all, &index, statuses));
    EXPECT(index == 0 && halo[0] == 9 && statuses[0].source == last);
    OK(allhands_waitany(6, all, &index, NULL));
    EXPECT(index == -1);

    // A request that always finishes at once does not keep the others waiting.
    int served[3] = {0};
    for (int turn = 0; turn < 6; turn++) {
        for (int i = 0; i < 3; i++)
            if (!all[i]) OK(allhands_irecv(halo, 1, INT, ALLHANDS_PROC_NULL, 0, comm, all + i));
        OK(allhands_waitany(3, all, &index, NULL));
        served[index]++;
    }
    HOLDS(served, 2, 2, 2);
    OK(allhands_waitall(3, all, NULL));
}

static void sub_groups(void) {
    allhands_comm_t evens, copy;
    int ranks[2], place, waiting;
    OK(allhands_comm_split(comm, rank % 2, 2 - rank, &evens));
    OK(allhands_comm_dup(evens, &copy));
    OK(allhands_all_gather(&rank, ranks, 1, INT, copy));
    if (rank != 1) HOLDS(ranks, 2, 0);
    OK(allhands_comm_close(copy));
    OK(allhands_comm_close(evens));

    OK(allhands_comm_local_rank(comm, &place));
    OK(allhands_comm_newcomers(comm, &waiting));
    EXPECT(place == rank && waiting == 0);
    OK(allhands_comm_origin(comm, rank, &place));
    EXPECT(place == -1);
    OK(allhands_comm_admit(&comm));
    OK(allhands_comm_origin(comm, rank, &place));
    EXPECT(place == rank);
}

int main(void) {
    OK(allhands_comm_join(&comm));
    find_place();
    EXPECT(size == 3);
    types_and_operators();
    // A blocking call that repeats an earlier one takes another path.
    for (int round = 0; round < 3; round++) {
        is_started = round == 2;
        reductions();
        equal_parts();
        unequal_parts();
        MAKE(barrier, comm);
    }
    messages();
    requests();
    sub_groups();
    OK(allhands_barrier(comm));
    OK(allhands_comm_close(comm));
    puts("passed");
}
