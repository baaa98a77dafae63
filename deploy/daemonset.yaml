# One agent on each node. Build deploy/Containerfile, push it, and put its name in `image`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tracer-agent
data:
  agent.toml: |
    listen = "0.0.0.0:9464"
    [select]
    # In either version of cgroups. The agent finds them in the node's hierarchies, which are mounted below.
    cgroups = ["/kubepods.slice", "/kubepods"]
    # [clickhouse]
    # url = "http://clickhouse:8123"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tracer-agent
spec:
  selector:
    matchLabels: {app: tracer-agent}
  template:
    metadata:
      labels: {app: tracer-agent}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      tolerations:
        - {operator: Exists, effect: NoSchedule}
      containers:
        - name: agent
          image: tracer:0.1.0
          env:
            - name: TRACER_HOST
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: TRACER_CLICKHOUSE_USER
              valueFrom: {secretKeyRef: {name: tracer-clickhouse, key: user, optional: true}}
            - name: TRACER_CLICKHOUSE_PASSWORD
              valueFrom: {secretKeyRef: {name: tracer-clickhouse, key: password, optional: true}}
          ports:
            - {name: metrics, containerPort: 9464}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 20m, memory: 96Mi}
            limits: {cpu: 500m, memory: 1Gi}
          securityContext:
            privileged: false
            readOnlyRootFilesystem: true
            # The default profiles keep a container from reading processes of the node, and from perf_event_open.
            appArmorProfile: {type: Unconfined}
            seccompProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              # From Linux 6.10 on, SYS_ADMIN and SYS_RESOURCE can go. Where NFS squashes root, add SETUID and SETGID.
              add: [BPF, PERFMON, SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, SYS_ADMIN, SYS_RESOURCE]
          volumeMounts:
            - {name: config, mountPath: /etc/tracer, readOnly: true}
            - {name: cgroup, mountPath: /host/cgroup, readOnly: true}
            - {name: data, mountPath: /var/lib/tracer}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: tracer-agent}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup}}
        - {name: data, hostPath: {path: /var/lib/tracer, type: DirectoryOrCreate}}
        - {name: scratch, emptyDir: {}}
