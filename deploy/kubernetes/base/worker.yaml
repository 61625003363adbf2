apiVersion: apps/v1
kind: Deployment
metadata: {name: shardplan-worker}
spec:
  selector:
    matchLabels: {app: shardplan-worker, devices: cpu}
  template:
    metadata:
      labels: {app: shardplan-worker, devices: cpu}
    spec:
      containers:
        - name: shardplan
          image: shardplan-worker-cpu
          args: [worker, --jobs, "2", --address, $(POD_IP), --alive-file, /tmp/alive]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: SHARDPLAN_MAX_JOB_BYTES, value: 8GiB}
            - {name: SHARDPLAN_SEARCH_PROCESSES, value: "2"}
          livenessProbe:
            exec: {command: [sh, -c, "find /tmp/alive -mmin -2 | grep -q ."]}
            initialDelaySeconds: 120
            periodSeconds: 30
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 16Gi}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: shardplan-worker}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: shardplan-worker}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
