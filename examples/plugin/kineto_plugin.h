/* The part of Kineto's plugin ABI that a plugin needs. Each structure starts with its size up to the end of its last
 * field, which UNPADDED gives. Every function returns 0 for success. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define UNPADDED(type, last) (offsetof(type, last) + sizeof(((type *)0)->last))

enum { EVENT_CPU_OP = 1, EVENT_KERNEL = 6, EVENT_PM_COUNTER = 22 };
enum { FLOW_ASYNC_CPU_GPU = 2 };

typedef struct { size_t size; int type; int64_t start_ns, end_ns, id; int32_t device, resource; } Event;
typedef struct { size_t size; int type; uint32_t id; bool is_start; } Flow;
typedef struct { size_t size; int64_t id, order; const char *name, *label; } Device;
typedef struct { size_t size; int32_t device, id, order; const char *name; } Resource;

typedef struct {
    size_t size;
    void *handle;
    int (*add_event)(void *, const Event *);
    int (*set_name)(void *, const char *);
    int (*set_flow)(void *, const Flow *);
    int (*add_metadata)(void *, const char *key, const char *json);
    int (*add_device)(void *, const Device *);
    int (*add_resource)(void *, const Resource *);
} Builder;

typedef struct { size_t size; void *profiler; int *enabled; size_t enabled_length; } Create;
typedef struct { size_t size; void *profiler; } Plain;
typedef struct { size_t size; void *profiler; char *name; size_t name_length; int *types; size_t types_length; } Query;
typedef struct { size_t size; void *profiler; const Builder *builder; } Process;

typedef struct {
    size_t size;
    int (*create)(Create *);
    int (*destroy)(Plain *);
    int (*query)(Query *);
    int (*start)(Plain *);
    int (*stop)(Plain *);
    void *correlation_hooks[4];
    int (*process)(Process *);
} Interface;

typedef struct { size_t size; void *handle; int (*add)(void *, const Interface *); } Registry;
