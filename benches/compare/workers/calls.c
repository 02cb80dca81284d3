/* One rank that times each kind of call: on MPI if USE_MPI is defined, and otherwise on allhands' C library.
 * README.md beside this file specifies the work, and calls.py is the same in Python. */
#include <err.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "orders.h"

#ifdef USE_MPI
#include <mpi.h>
#define PICK(mpi, ours) MPI_##mpi
#define F32 MPI_FLOAT
#define SUM MPI_SUM
#define NO_STATUS MPI_STATUS_IGNORE
#define LAST_ERROR "an MPI call failed"
#define comm MPI_COMM_WORLD
typedef MPI_Request request;
#else
#include <allhands.h>
#define PICK(mpi, ours) allhands_##ours
#define F32 ALLHANDS_FLOAT32
#define SUM ALLHANDS_SUM
#define NO_STATUS NULL
#define LAST_ERROR allhands_last_error_message()
static allhands_comm_t comm;
typedef allhands_request_t request;
#endif

#define CHECK(call) do if (call) errx(1, "%s", LAST_ERROR); while (0)
/* For the functions that take the same arguments in both libraries. */
#define CALL(mpi, ours, ...) CHECK(PICK(mpi, ours)(__VA_ARGS__))

enum { MOST_FLOATS = 4 << 20, WINDOW = 64, CHECKED_STRIDE = 1021 };

static float *in, *out;
static int rank, size, root, bursts;

static void ping_pong(int n) {
    for (int turn = 0; turn < 2; turn++)
        if (turn == rank % 2) CALL(Send, send, in, n, F32, rank ^ 1, 0, comm);
        else CALL(Recv, recv, out, n, F32, rank ^ 1, 0, comm, NO_STATUS);
}

static void halo(int n) {
    request requests[4];
    for (int side = 0; side < 2; side++) {
        int step = side ? 1 : size - 1, half = n / 2;
        int from = (rank + size - step) % size, to = (rank + step) % size;
        CALL(Irecv, irecv, out + side * half, half, F32, from, side, comm, &requests[side]);
        CALL(Isend, isend, in + side * half, half, F32, to, side, comm, &requests[2 + side]);
    }
    for (int i = 0; i < 4; i++) CALL(Wait, wait, &requests[i], NO_STATUS);
}

static void all_to_all(int n) {
    CHECK(PICK(Alltoall(in, n / size, F32, out, n / size, F32, comm), all_to_all(in, out, n / size, F32, comm)));
}

static void all_gather(int n) {
    CHECK(PICK(Allgather(in, n / size, F32, out, n / size, F32, comm), all_gather(in, out, n / size, F32, comm)));
}

static void reduce_scatter(int n) { CALL(Reduce_scatter_block, reduce_scatter, in, out, n / size, F32, SUM, comm); }

static void all_reduce(int n) { CALL(Allreduce, all_reduce, in, out, n, F32, SUM, comm); }

static void reduce(int n) {
    root = (root + 1) % size;
    CALL(Reduce, reduce, in, out, n, F32, SUM, root, comm);
}

static void broadcast(int n) {
    root = (root + 1) % size;
    CALL(Bcast, broadcast, root == rank ? in : out, n, F32, root, comm);
}

static void message_rate(int n) {
    request requests[WINDOW];
    for (int i = 0; i < WINDOW; i++)
        if (rank % 2) CALL(Irecv, irecv, out + i * n, n, F32, rank ^ 1, 0, comm, &requests[i]);
        else CALL(Isend, isend, in + i * n, n, F32, rank ^ 1, 0, comm, &requests[i]);
    for (int i = 0; i < WINDOW; i++) CALL(Wait, wait, &requests[i], NO_STATUS);
    if (rank % 2) CALL(Send, send, in, n, F32, rank ^ 1, 1, comm);
    else CALL(Recv, recv, out, n, F32, rank ^ 1, 1, comm, NO_STATUS);
}

typedef void call_function(int n);

static call_function *call_named(const char *name) {
#define TRY(call) if (strcmp(name, #call) == 0) return call;
    TRY(ping_pong) TRY(halo) TRY(all_to_all) TRY(all_gather) TRY(reduce_scatter)
    TRY(all_reduce) TRY(reduce) TRY(broadcast) TRY(message_rate)
    errx(1, "unknown call: %s", name);
}

/* Every byte of a rank's input. It changes with each burst, so that a stale result shows. */
static int byte_of(int owner) { return 0x40 + owner + bursts % 2; }

static float input_of(int owner) {
    float value;
    memset(&value, byte_of(owner), sizeof value);
    return value;
}

static float expected(call_function *call, int n, int index) {
    if (call == ping_pong || call == message_rate) return input_of(rank ^ 1);
    if (call == halo) return input_of((rank + (index < n / 2 ? 1 : size - 1)) % size);
    if (call == all_to_all || call == all_gather) return input_of(index / (n / size));
    if (call == broadcast) return input_of(root);
    float sum = 0;
    for (int owner = 0; owner < size; owner++) sum += input_of(owner);
    return sum;
}

/* Reads few elements, so as to leave the caches as the calls left them. */
static void check(call_function *call, int n) {
    if ((call == reduce && root != rank) || (call == broadcast && root == rank)) return;
    int length = call == reduce_scatter ? n / size : call == message_rate && rank % 2 ? n * WINDOW : n;
    for (int i = length - 1; i >= 0; i -= length > CHECKED_STRIDE ? CHECKED_STRIDE : 1)
        if (!(fabsf(out[i] / expected(call, n, i) - 1) < 1e-6)) errx(1, "wrong result");
}

static int64_t burst(const void *context, const char *name, size_t length, int calls) {
    (void)context;
    call_function *call = call_named(name);
    int messages = call == message_rate ? WINDOW : 1;
    int64_t elapsed_ns = 0;
    bursts++;
    CALL(Barrier, barrier, comm);
    for (int done = 0; done < calls; done += messages) {
        memset(in, byte_of(rank), messages * length * sizeof(float));
        int64_t start_ns = now_ns();
        call(length);
        elapsed_ns += now_ns() - start_ns;
    }
    /* So that no check takes a core from a rank that is still being timed. */
    CALL(Barrier, barrier, comm);
    check(call, length);
    return elapsed_ns;
}

int main(int argc, char **argv) {
    if (argc != 2) errx(2, "this is a worker; start it through benches/compare/run calls");
    CHECK(PICK(Init(&argc, &argv), comm_join(&comm)));
    CALL(Comm_rank, comm_rank, comm, &rank);
    CALL(Comm_size, comm_size, comm, &size);
    in = calloc(MOST_FLOATS, sizeof(float)), out = calloc(MOST_FLOATS, sizeof(float));
    if (!in || !out) err(1, "allocating the buffers");
    take_orders(argv[1], rank, size, burst, NULL);
    return PICK(Finalize(), comm_close(comm));
}
