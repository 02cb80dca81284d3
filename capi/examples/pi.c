// Computes pi as an integral, and starts again with the ranks that are left if one dies.
//
//     cc pi.c $(pkg-config --cflags --libs allhands) -o pi
//     allhands run -n 3 -- ./pi
#include <allhands.h>
#include <stdio.h>

enum { STRIPS = 1000000 };

static int fail(void) {
    fprintf(stderr, "%s\n", allhands_last_error_message());
    return 1;
}

int main(void) {
    allhands_comm_t comm;
    if (allhands_comm_join(&comm) != ALLHANDS_SUCCESS) return fail();

    for (;;) {
        int rank, size;
        allhands_comm_rank(comm, &rank);
        allhands_comm_size(comm, &size);

        double share = 0, pi;
        for (int strip = rank; strip < STRIPS; strip += size) {
            double x = (strip + 0.5) / STRIPS;
            share += 4 / (1 + x * x) / STRIPS;
        }
        allhands_result_t result =
            allhands_all_reduce(&share, &pi, 1, ALLHANDS_FLOAT64, ALLHANDS_SUM, comm);
        if (result == ALLHANDS_SUCCESS) {
            printf("rank %d of %d has %.10f\n", rank, size, pi);
            break;
        }
        if (!allhands_is_recoverable(result)) return fail();
        printf("starting again, because %s\n", allhands_last_error_message());
        if (allhands_comm_recover(&comm) != ALLHANDS_SUCCESS) return fail();
    }
    return allhands_comm_close(comm) == ALLHANDS_SUCCESS ? 0 : fail();
}
