/* delay MILLISECONDS LOSS
 *
 * Makes the tun devices far0 and far1, and passes each packet from one to the other after a delay,
 * or drops it with the given probability. Unlike netem, it needs no kernel module but tun. It ends
 * with its standard input. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { MTU = 9000, CAPACITY = 8192, BATCH = 32 };

struct packet {
    long long due_ns;
    ssize_t length;
    char bytes[MTU];
};

/* The packets on their way in one direction. */
struct line {
    int from, to;
    size_t first, count;
    struct packet packets[CAPACITY];
};

static long long now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int open_device(const char *name) {
    struct ifreq device = {.ifr_flags = IFF_TUN | IFF_NO_PI};
    snprintf(device.ifr_name, sizeof device.ifr_name, "%s", name);
    int descriptor = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    if (descriptor < 0 || ioctl(descriptor, TUNSETIFF, &device) < 0) {
        perror(name);
        exit(1);
    }
    return descriptor;
}

static void take_in(struct line *line, long long delay_ns, double loss) {
    for (int taken = 0; taken < BATCH && line->count < CAPACITY; taken++) {
        struct packet *packet = &line->packets[(line->first + line->count) % CAPACITY];
        packet->length = read(line->from, packet->bytes, MTU);
        if (packet->length <= 0) return;
        packet->due_ns = now_ns() + delay_ns;
        if (drand48() >= loss) line->count++;
    }
}

/* Returns the time until the next packet is due, or `longest_ns` if that is sooner. */
static long long pass_on(struct line *line, long long longest_ns) {
    for (; line->count > 0; line->count--, line->first = (line->first + 1) % CAPACITY) {
        struct packet *packet = &line->packets[line->first];
        long long left_ns = packet->due_ns - now_ns();
        if (left_ns > 0) return left_ns < longest_ns ? left_ns : longest_ns;
        /* A device that is not up yet refuses it, as a wire would lose it. */
        ssize_t written = write(line->to, packet->bytes, packet->length);
        (void)written;
    }
    return longest_ns;
}

int main(int count, char **arguments) {
    static struct line lines[2];
    if (count != 3) return 2;
    long long delay_ns = atof(arguments[1]) * 1e6;
    double loss = atof(arguments[2]);
    lines[0].from = lines[1].to = open_device("far0");
    lines[1].from = lines[0].to = open_device("far1");
    puts("ready");
    fflush(stdout);

    struct pollfd inputs[] = {{lines[0].from, POLLIN}, {lines[1].from, POLLIN}, {0, POLLIN}};
    while (!inputs[2].revents) {
        long long wait_ns = 100000000;
        for (struct line *line = lines; line < lines + 2; line++) {
            take_in(line, delay_ns, loss);
            wait_ns = pass_on(line, wait_ns);
        }
        ppoll(inputs, 3, &(struct timespec){.tv_nsec = wait_ns}, NULL);
    }
}
