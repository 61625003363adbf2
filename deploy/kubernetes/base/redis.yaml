apiVersion: v1
kind: Service
metadata: {name: shardplan-redis}
spec:
  selector: {app: shardplan-redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: shardplan-redis}
spec:
  serviceName: shardplan-redis
  replicas: 1
  selector:
    matchLabels: {app: shardplan-redis}
  template:
    metadata:
      labels: {app: shardplan-redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4-bookworm
          args:
            [redis-server, --port, "6379", --dir, /data, --requirepass, $(REDISCLI_AUTH), --save, "",
             --appendonly, "yes", --appendfsync, always, --maxmemory, 2gb, --maxmemory-policy, volatile-lru]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: shardplan, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [sh, -c, "redis-cli -p 6379 ping | grep -q PONG"]}
            periodSeconds: 5
          livenessProbe:
            tcpSocket: {port: redis}
          resources: # rewriting the append-only file can take as much again as maxmemory
            requests: {cpu: 250m, memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
