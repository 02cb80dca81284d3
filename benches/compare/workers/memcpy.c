/* The limit: `memcpy SOCKET` is a group of one, whose all-gather is one copy of the buffer. */
#include <err.h>
#include <string.h>

#include "method.h"

/* A lone rank's sum is its input. */
static void all_reduce(float *data, size_t length) { (void)data, (void)length; }

static void all_gather(const float *part, size_t part_length, float *all) {
    memcpy(all, part, part_length * sizeof(float));
}

int main(int argc, char **argv) {
    if (argc != 2) errx(2, "usage: memcpy SOCKET");
    struct library alone = {.world_size = 1, .all_reduce = all_reduce, .all_gather = all_gather};
    serve(&alone, argv[1]);
}
