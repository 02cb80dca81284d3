// Bad arguments, a fork, a mismatch and a death.
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

static int values[8];

static void faults_that_concern_no_other_rank(void) {
    allhands_request_t request = (allhands_request_t)values;
    FAILS(allhands_comm_join(NULL), INVALID_INPUT, -1, "comm is NULL");
    FAILS(allhands_barrier(NULL), INVALID_INPUT, -1, "allhands_barrier: comm is NULL");
    FAILS(allhands_comm_close(NULL), INVALID_INPUT, -1, "comm is NULL");
    FAILS(allhands_comm_recover(NULL), INVALID_INPUT, -1, "comm is NULL");
    FAILS(allhands_comm_rank(comm, NULL), INVALID_INPUT, -1, "rank is NULL");
    FAILS(allhands_send(values, 1, INT, -1, 0, comm), INVALID_INPUT, -1, "dest is -1");
    FAILS(allhands_send(values, 1, INT, 0, ALLHANDS_ANY_TAG, comm), INVALID_INPUT, -1, "only a receive");
    FAILS(allhands_recv(NULL, 1, INT, 0, 0, comm, NULL), INVALID_INPUT, -1, "buf is NULL");
    FAILS(allhands_isend(values, 1, INT, 0, 0, comm, NULL), INVALID_INPUT, -1, "request is NULL");
    FAILS(allhands_irecv(values, 1, 0, 0, 0, comm, &request), INVALID_INPUT, -1, "0 is not an");
    FAILS(allhands_wait(&request, NULL), INVALID_INPUT, -1, "*request is NULL");
    FAILS(allhands_test(&request, values, NULL), INVALID_INPUT, -1, "*request is NULL");
    FAILS(allhands_waitall(1, NULL, NULL), INVALID_INPUT, -1, "requests is NULL");
    FAILS(allhands_waitany(1, &request, NULL, NULL), INVALID_INPUT, -1, "index is NULL");
    FAILS(allhands_sendrecv(values, 2, INT, 0, 0, values + 1, 2, INT, 0, 0, comm, NULL), INVALID_INPUT, -1, "overlap");

    if (fork() == 0) {
        FAILS(allhands_barrier(comm), UNSUPPORTED, -1, "a forked child");
        _exit(0);
    }
    int status;
    EXPECT(wait(&status) > 0 && status == 0);
    OK(allhands_barrier(comm));
}

// Rank 1 makes the call, and the others wait for it.
#define REFUSED(call, text)                                                   \
    do {                                                                      \
        FAILS(rank == 1 ? (call) : allhands_barrier(comm), INVALID_INPUT, 1, text); \
        OK(allhands_comm_recover(&comm));                                     \
    } while (0)

static void faults_that_fail_the_group(void) {
    const size_t ones[3] = {1, 1, 1}, same[3] = {0, 1, 1}, far[3] = {0, 1, SIZE_MAX};
    allhands_comm_t half;
    allhands_request_t request;
    REFUSED(allhands_ibarrier(comm, NULL), "request is NULL");
    REFUSED(allhands_ibroadcast(values, 1, INT, 3, comm, &request), "root is 3");
    REFUSED(allhands_all_reduce(NULL, values, 1, INT, ALLHANDS_SUM, comm), "sendbuf is NULL");
    REFUSED(allhands_all_reduce(values, values, 1, INT, 77, comm), "77 is not an allhands_op_t");
    REFUSED(allhands_scan(values, values, 1, ALLHANDS_SUM, ALLHANDS_SUM, comm), "is not an allhands_datatype_t");
    REFUSED(allhands_all_reduce(values, values, 1, INT, ALLHANDS_AVG, comm), "not defined for i32");
    REFUSED(allhands_broadcast((char *)values + 1, 1, INT, 0, comm), "not aligned to 4 bytes");
    REFUSED(allhands_broadcast(values, 1, INT, 3, comm), "root is 3");
    REFUSED(allhands_all_to_all(values, values, -1, INT, comm), "cannot have");
    REFUSED(allhands_all_gather_v(values, 1, values, NULL, NULL, INT, comm), "the counts of recvbuf are NULL");
    REFUSED(allhands_all_gather_v(values, 1, values, ones, same, INT, comm), "the parts of recvbuf overlap");
    REFUSED(allhands_all_gather_v(values, 1, values, ones, far, INT, comm), "cannot have");
    REFUSED(allhands_comm_split(comm, -1, 0, &half), "color is -1");

    // Rank 1 expects one element too many from rank 2. The others may learn of it only at their next call.
    const size_t counts[3] = {1, 1, rank == 1 ? 2 : 1};
    allhands_result_t result = allhands_all_gather_v(&rank, 1, values, counts, NULL, INT, comm);
    FAILS(result ? result : allhands_barrier(comm), INVALID_INPUT, 1, "rank 2 sent 1 elements, not 2");
    OK(allhands_comm_recover(&comm));

    OK(allhands_iall_gather_v(&rank, 1, values, counts, NULL, INT, comm, &request));
    result = allhands_wait(&request, NULL);
    FAILS(result ? result : allhands_barrier(comm), INVALID_INPUT, 1, "not 2 (allhands_iall_gather_v)");
    OK(allhands_comm_recover(&comm));

    FAILS(allhands_all_reduce(values, values, rank == 2 ? 3 : 4, INT, ALLHANDS_SUM, comm), MISMATCH, 2,
          "rank 2 called all_reduce(3 x i32, Sum)");
    OK(allhands_comm_recover(&comm));
}

static void a_death_and_an_abort(void) {
    int old_rank = rank, origin;
    allhands_request_t requests[2];
    OK(allhands_irecv(values, 1, INT, 1, 0, comm, requests));
    OK(allhands_barrier(comm));
    if (rank == 1) raise(SIGKILL);
    OK(allhands_ibarrier(comm, requests + 1));
    FAILS(allhands_waitall(2, requests, NULL), RANK_LOST, 1, "receive from rank 1");
    EXPECT(!requests[0] && !requests[1]);
    FAILS(allhands_barrier(comm), RANK_LOST, 1, "rank 1");
    EXPECT(allhands_is_recoverable(ALLHANDS_ERROR_RANK_LOST));
    EXPECT(!allhands_is_recoverable(ALLHANDS_ERROR_MISMATCH) && !allhands_is_recoverable(-5));
    OK(allhands_comm_recover(&comm));
    find_place();
    OK(allhands_comm_origin(comm, rank, &origin));
    EXPECT(size == 2 && origin == old_rank);

    if (rank == 0) OK(allhands_comm_abort(comm, "disk full"));
    FAILS(allhands_barrier(comm), ABORTED, 0, "disk full");
    FAILS(allhands_comm_close(comm), ABORTED, 0, "disk full");
}

int main(void) {
    OK(allhands_comm_join(&comm));
    find_place();
    EXPECT(size == 3);
    faults_that_concern_no_other_rank();
    faults_that_fail_the_group();
    a_death_and_an_abort();

    setenv("ALLHANDS_TRANSPORT", "pigeon", 1);
    FAILS(allhands_comm_join(&comm), CONFIG, -1, "ALLHANDS_TRANSPORT");
    EXPECT(comm == NULL);
    puts("passed");
}
