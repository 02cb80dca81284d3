#include "orders.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static int connect_to(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) != 0) err(1, "%s", path);
    return fd;
}

void take_orders(const char *socket_path, int rank, int world_size, burst_function *burst,
                 const void *context) {
    int fd = connect_to(socket_path);
    FILE *orders = fdopen(fd, "r"), *replies = fdopen(dup(fd), "w");
    if (!orders || !replies) err(1, "%s", socket_path);
    fprintf(replies, "%d %d\n", rank, world_size);
    fflush(replies);

    char collective[16];
    size_t bytes;
    int calls, bursts;
    while (fscanf(orders, "%15s %zu %d %d", collective, &bytes, &calls, &bursts) == 4) {
        /* Held back until the end: a write would wake the harness, which would take a core. */
        int64_t *elapsed_ns = calloc(bursts, sizeof *elapsed_ns);
        if (!elapsed_ns) err(1, "allocating %d times", bursts);
        for (int i = 0; i < bursts; i++)
            elapsed_ns[i] = burst(context, collective, bytes / sizeof(float), calls);
        for (int i = 0; i < bursts; i++) fprintf(replies, "%jd ", (intmax_t)elapsed_ns[i]);
        fputc('\n', replies);
        fflush(replies);
        free(elapsed_ns);
    }
}
