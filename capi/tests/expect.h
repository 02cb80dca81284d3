// Checks for the test programs, which run as three ranks.
#include <allhands.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                             \
    do {                                                                              \
        if (!(condition)) {                                                           \
            fprintf(stderr, "%s:%d: not %s (last error: %s)\n", __FILE__, __LINE__,   \
                    #condition, allhands_last_error_message());                       \
            exit(1);                                                                  \
        }                                                                             \
    } while (0)

#define OK(call) EXPECT((call) == ALLHANDS_SUCCESS)

// `blamed` is the only rank at fault, or -1 for none.
#define FAILS(call, code, blamed, text)                                                \
    EXPECT((call) == ALLHANDS_ERROR_##code && allhands_last_error_rank(0) == (blamed) && \
           allhands_last_error_rank(1) == -1 && strstr(allhands_last_error_message(), text))

#define HOLDS(values, ...) EXPECT(!memcmp(values, (int[]){__VA_ARGS__}, sizeof((int[]){__VA_ARGS__})))

#define INT ALLHANDS_INT32

static allhands_comm_t comm;
static int rank, size;

static void find_place(void) {
    OK(allhands_comm_rank(comm, &rank));
    OK(allhands_comm_size(comm, &size));
}
