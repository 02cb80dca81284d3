/* What loopback TCP allows: `bare_tcp SOCKET RANKS` forks ranks with a connection for each pair. They
 * send no headers and never sleep. It has only all-reduce, on a power of two of ranks. */
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "method.h"
#include "ranks.h"

enum { WINDOW_FLOATS = 262144, SMALL_FLOATS = 16384 };

static int sockets[MAX_RANKS][MAX_RANKS];
static float incoming[WINDOW_FLOATS / 2];

static size_t moved(ssize_t count) {
    if (count == 0 || (count < 0 && errno != EAGAIN)) exit(1);
    return count < 0 ? 0 : count;
}

static void exchange(int peer, const float *ours, float *theirs, size_t length) {
    int socket = sockets[rank][peer];
    for (size_t bytes = length * sizeof(float), sent = 0, received = 0; sent + received < 2 * bytes;) {
        size_t before = sent + received;
        if (sent < bytes) sent += moved(send(socket, (const char *)ours + sent, bytes - sent, MSG_DONTWAIT));
        if (received < bytes)
            received += moved(recv(socket, (char *)theirs + received, bytes - received, MSG_DONTWAIT));
        if (is_crowded && sent + received == before) sched_yield();
    }
}

static void add(float *restrict sums, size_t length) {
    for (size_t i = 0; i < length; i++) sums[i] += incoming[i];
}

/* Exchanges whole buffers while they are small, and otherwise halves, which it shares on the way back. */
static void sum_from(int distance, float *data, size_t length) {
    if (distance == ranks) return;
    int peer = rank ^ distance;
    if (length <= SMALL_FLOATS) {
        exchange(peer, data, incoming, length);
        add(data, length);
        sum_from(2 * distance, data, length);
        return;
    }
    size_t half = length / 2;
    float *ours = rank < peer ? data : data + half, *theirs = rank < peer ? data + half : data;
    exchange(peer, theirs, incoming, half);
    add(ours, half);
    sum_from(2 * distance, ours, half);
    exchange(peer, ours, theirs, half);
}

static void all_reduce(float *data, size_t length) {
    for (size_t done = 0; done < length; done += WINDOW_FLOATS)
        sum_from(1, data + done, length - done < WINDOW_FLOATS ? length - done : WINDOW_FLOATS);
}

static void connect_pair(int a, int b) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *name = (struct sockaddr *)&address;
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    int ends[] = {listener, sockets[a][b] = socket(AF_INET, SOCK_STREAM, 0)};
    for (int end = 0; end < 2; end++) {
        setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
        setsockopt(ends[end], IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
    }
    if (bind(listener, name, size) || listen(listener, 1) || getsockname(listener, name, &size) ||
        connect(sockets[a][b], name, size) || (sockets[b][a] = accept(listener, NULL, NULL)) < 0)
        err(1, "connecting");
    close(listener);
}

int main(int argc, char **argv) {
    if (argc != 3) errx(2, "usage: bare_tcp SOCKET RANKS");
    ranks = atoi(argv[2]);
    for (int a = 0; a < ranks; a++)
        for (int b = 0; b < a; b++) connect_pair(a, b);
    fork_ranks();
    serve(&(struct library){rank, ranks, all_reduce, NULL, NULL}, argv[1]);
    while (wait(NULL) > 0) {}
}
