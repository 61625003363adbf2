apiVersion: v1
kind: Service
metadata: {name: shardplan}
spec:
  selector: {app: shardplan-api}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: shardplan-api}
spec:
  selector:
    matchLabels: {app: shardplan-api}
  template:
    metadata:
      labels: {app: shardplan-api}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      containers:
        - name: shardplan
          image: shardplan-api
          args: [serve, --host, 0.0.0.0, --port, "8000"]
          env:
            - name: SHARDPLAN_API_KEYS
              valueFrom:
                secretKeyRef: {name: shardplan, key: api-keys}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe: # a full store must not take every pod away, and with them the saved plans
            httpGet: {path: "/readyz?writes=false", port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: # until the Service has stopped sending requests here
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: shardplan-api}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: shardplan-api}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: shardplan-api}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: shardplan-api}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
