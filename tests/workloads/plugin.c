/* A test plugin. -DOLD, -DNO_ENTRY, -DCRASH, -DHANG and -DREFUSE each spoil it in one way. */
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "../../examples/plugin/kineto_plugin.h"

static int64_t began;

static int create(Create *parameters) { return puts("chatter on stdout"), parameters->profiler = &began, 0; }
static int query(Query *parameters) { return snprintf(parameters->name, parameters->name_length, "test"), 0; }
static int nothing(Plain *parameters) { return parameters->profiler == &began ? 0 : -1; }

static int start(Plain *parameters) {
    began = time(NULL) * 1000000000LL;
#ifdef REFUSE
    return 13;
#endif
    return nothing(parameters);
}

static int process(Process *parameters) {
#ifdef CRASH
    *(volatile int *)parameters->builder->handle = *(volatile int *)NULL;
#endif
#ifdef HANG
    pause();
#endif
    const Builder *out = parameters->builder;
    char uid[16];
    snprintf(uid, sizeof uid, "%d", getuid());
    out->add_device(out->handle, &(Device){UNPADDED(Device, label), 77, 0, "Widget", "0"});
    out->add_resource(out->handle, &(Resource){UNPADDED(Resource, name), 77, 3, 0, "pipe 3"});
    for (int i = 0; i < 2; i++) {
        out->add_event(out->handle, &(Event){UNPADDED(Event, resource), EVENT_KERNEL, began + i * 5000, began + i * 5000 + 2000, i, 77, 3});
        out->set_name(out->handle, "work \"\x01\xff");
        out->set_flow(out->handle, &(Flow){UNPADDED(Flow, is_start), FLOW_ASYNC_CPU_GPU, 5, i == 0});
        out->add_metadata(out->handle, "uid", uid);
        out->add_metadata(out->handle, "broken", "{not json");
    }
    /* An event of an older ABI is refused, and its name does not fall to the one before. */
    if (out->add_event(out->handle, &(Event){8, EVENT_KERNEL}) == 0 || out->set_name(out->handle, "stray") == 0) return -1;
    out->add_event(out->handle, &(Event){UNPADDED(Event, resource), EVENT_PM_COUNTER, began, began, 0, 77, 3});
    out->set_name(out->handle, "heat");
    return out->add_metadata(out->handle, "celsius", "41.5");
}

#ifdef NO_ENTRY
#define KinetoPlugin_register something_else
#endif
int KinetoPlugin_register(const Registry *registry) {
    Interface interface = {UNPADDED(Interface, process), create, nothing, query, start, nothing, {0}, process};
#ifdef OLD
    interface.size = 56;
#endif
    return registry->add(registry->handle, &interface);
}
