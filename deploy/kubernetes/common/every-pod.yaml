# What the API's and the workers' pods have in common.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: shardplan
          envFrom:
            - configMapRef: {name: shardplan-settings}
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: shardplan, key: redis-password}
            - {name: SHARDPLAN_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@shardplan-redis:6379/0"}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
