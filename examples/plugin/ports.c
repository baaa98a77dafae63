/* A plugin that adds the traffic of each network interface and InfiniBand port to a trace, ten times a second.
 *
 *   cc -O2 -shared -fPIC -pthread ports.c -o plugins/ports.so
 *   sudo tracer attach --pid 4242 --plugin-dir plugins
 */
#include <glob.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "kineto_plugin.h"

enum { MAX_COUNTERS = 256, MAX_SAMPLES = 1 << 20, PERIOD_US = 100000, DEVICE = 9000 };

static struct { char *path, port[64]; const char *key; double bytes_each; unsigned long long last; } counters[MAX_COUNTERS];
static struct Sample { int64_t time; int counter; double rate; } *samples;
static int counter_count, sample_count;
static atomic_bool is_running;
static pthread_t sampler;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void discover(const char *pattern, const char *key, double bytes_each) {
    glob_t found;
    if (glob(pattern, 0, NULL, &found) != 0) return;
    for (size_t i = 0; i < found.gl_pathc && counter_count < MAX_COUNTERS; i++, counter_count++) {
        char device[48] = "", port[8] = "";
        sscanf(found.gl_pathv[i], "/sys/class/%*[^/]/%47[^/]/ports/%7[^/]", device, port);
        snprintf(counters[counter_count].port, sizeof counters->port, "%s%s%s", device, *port ? ":" : "", port);
        counters[counter_count].path = strdup(found.gl_pathv[i]);
        counters[counter_count].key = key;
        counters[counter_count].bytes_each = bytes_each;
    }
    globfree(&found);
}

static void *sample(void *unused) {
    for (int64_t before = 0, time = now(); is_running; usleep(PERIOD_US), before = time, time = now()) {
        for (int i = 0; i < counter_count && sample_count < MAX_SAMPLES; i++) {
            FILE *file = fopen(counters[i].path, "r");
            unsigned long long total;
            if (!file) continue;
            if (fscanf(file, "%llu", &total) == 1) {
                double rate = (total - counters[i].last) * counters[i].bytes_each * 1e3 / (time - before);
                if (before && total >= counters[i].last) samples[sample_count++] = (struct Sample){before, i, rate};
                counters[i].last = total;
            }
            fclose(file);
        }
    }
    return unused;
}

static int create(Create *parameters) {
    discover("/sys/class/net/*/statistics/rx_bytes", "receive MB/s", 1);
    discover("/sys/class/net/*/statistics/tx_bytes", "send MB/s", 1);
    /* InfiniBand counts in units of four bytes. */
    discover("/sys/class/infiniband/*/ports/*/counters/port_rcv_data", "receive MB/s", 4);
    discover("/sys/class/infiniband/*/ports/*/counters/port_xmit_data", "send MB/s", 4);
    parameters->profiler = samples = calloc(MAX_SAMPLES, sizeof *samples);
    return samples ? 0 : -1;
}

static int query(Query *parameters) {
    snprintf(parameters->name, parameters->name_length, "ports");
    if (parameters->types_length > 0) parameters->types[0] = EVENT_PM_COUNTER;
    return 0;
}

static int start(Plain *parameters) {
    is_running = true;
    return pthread_create(&sampler, NULL, sample, parameters);
}

static int stop(Plain *parameters) {
    (void)parameters;
    is_running = false;
    return pthread_join(sampler, NULL);
}

static int destroy(Plain *parameters) { return free(parameters->profiler), 0; }

static int process(Process *parameters) {
    const Builder *out = parameters->builder;
    out->add_device(out->handle, &(Device){UNPADDED(Device, label), DEVICE, DEVICE, "Network", "ports"});
    for (const struct Sample *it = samples; it < samples + sample_count; it++) {
        char value[32];
        snprintf(value, sizeof value, "%.3f", it->rate);
        out->add_event(out->handle, &(Event){UNPADDED(Event, resource), EVENT_PM_COUNTER, it->time, it->time, 0, DEVICE, 0});
        out->set_name(out->handle, counters[it->counter].port);
        out->add_metadata(out->handle, counters[it->counter].key, value);
    }
    return 0;
}

int KinetoPlugin_register(const Registry *registry) {
    static const Interface interface = {UNPADDED(Interface, process), create, destroy, query, start, stop, {0}, process};
    return registry->size < UNPADDED(Registry, add) ? -1 : registry->add(registry->handle, &interface);
}
