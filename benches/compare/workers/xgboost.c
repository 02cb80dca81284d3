/* XGBoost's collective, through its C API: the Python wrappers copy or pickle every buffer.
 *
 *   xgboost tracker JSON   runs the tracker, and prints the settings that reach it
 *   xgboost SOCKET JSON    runs one rank
 */
#include <err.h>
#include <stdio.h>
#include <string.h>

#include "method.h"

/* The wheel has the library but no headers. */
const char *XGBGetLastError(void);
int XGTrackerCreate(const char *json, void **tracker);
int XGTrackerRun(void *tracker, const char *json);
int XGTrackerWorkerArgs(void *tracker, const char **json);
int XGTrackerWaitFor(void *tracker, const char *json);
int XGCommunicatorInit(const char *json);
int XGCommunicatorFinalize(void);
int XGCommunicatorGetRank(void);
int XGCommunicatorGetWorldSize(void);
int XGCommunicatorAllreduce(void *data, size_t length, int type, int op);
int XGCommunicatorBroadcast(void *data, size_t bytes, int root);
int XGCommunicatorAllgather(void *all, size_t all_bytes);
enum { TYPE_FLOAT32 = 1, OP_SUM = 2 };

static struct library xgboost;

static void must(int status) {
    if (status != 0) errx(1, "%s", XGBGetLastError());
}

static void all_reduce(float *data, size_t length) {
    must(XGCommunicatorAllreduce(data, length, TYPE_FLOAT32, OP_SUM));
}

static void broadcast(float *data, size_t length, int root) {
    must(XGCommunicatorBroadcast(data, length * sizeof(float), root));
}

/* XGBoost gathers only in place, so we make the one copy that the other libraries make inside. */
static void all_gather(const float *part, size_t part_length, float *all) {
    size_t part_bytes = part_length * sizeof(float);
    memcpy(all + xgboost.rank * part_length, part, part_bytes);
    must(XGCommunicatorAllgather(all, part_bytes * xgboost.world_size));
}

static void run_tracker(const char *json) {
    void *tracker;
    const char *settings;
    must(XGTrackerCreate(json, &tracker));
    must(XGTrackerRun(tracker, "{}"));
    must(XGTrackerWorkerArgs(tracker, &settings));
    puts(settings);
    fflush(stdout);
    must(XGTrackerWaitFor(tracker, "{}"));
}

static void run_rank(const char *socket_path, const char *json) {
    must(XGCommunicatorInit(json));
    xgboost = (struct library){
        .rank = XGCommunicatorGetRank(), .world_size = XGCommunicatorGetWorldSize(),
        .all_reduce = all_reduce, .broadcast = broadcast, .all_gather = all_gather,
    };
    serve(&xgboost, socket_path);
    must(XGCommunicatorFinalize());
}

int main(int argc, char **argv) {
    if (argc != 3) errx(2, "usage: xgboost tracker|SOCKET JSON");
    if (strcmp(argv[1], "tracker") == 0)
        run_tracker(argv[2]);
    else
        run_rank(argv[1], argv[2]);
}
