apiVersion: apps/v1
kind: Deployment
metadata: {name: shardplan-gpu-worker}
spec:
  replicas: 1
  strategy: {type: Recreate} # a rolling update would wait for spare GPUs
  selector:
    matchLabels: {app: shardplan-worker, devices: gpu}
  template:
    metadata:
      labels: {app: shardplan-worker, devices: gpu}
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: shardplan
          image: shardplan-worker-cuda
          args: [worker, --jobs, "0", --address, $(POD_IP), --alive-file, /tmp/alive]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: SHARDPLAN_MAX_JOB_BYTES, value: 56GiB}
          livenessProbe:
            exec: {command: [sh, -c, "find /tmp/alive -mmin -2 | grep -q ."]}
            initialDelaySeconds: 120
            periodSeconds: 30
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits: {memory: 64Gi, nvidia.com/gpu: 4}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
