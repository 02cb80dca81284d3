/* One rank of an MPI library: `mpirun ... PROGRAM SOCKET`. By default an MPI error ends the job. */
#include <err.h>
#include <mpi.h>

#include "method.h"

static void all_reduce(float *data, size_t length) {
    MPI_Allreduce(MPI_IN_PLACE, data, length, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void broadcast(float *data, size_t length, int root) {
    MPI_Bcast(data, length, MPI_FLOAT, root, MPI_COMM_WORLD);
}

static void all_gather(const float *part, size_t part_length, float *all) {
    MPI_Allgather(part, part_length, MPI_FLOAT, all, part_length, MPI_FLOAT, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    if (argc != 2) errx(2, "this is a worker; start it through benches/compare/run");
    struct library mpi = {
        .all_reduce = all_reduce, .broadcast = broadcast, .all_gather = all_gather,
    };
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &mpi.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &mpi.world_size);
    serve(&mpi, argv[1]);
    return MPI_Finalize();
}
