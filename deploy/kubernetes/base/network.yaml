# Whoever reaches Redis can submit work, and torchrun's rendezvous has no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: shardplan-redis}
spec:
  podSelector:
    matchLabels: {app: shardplan-redis}
  ingress:
    - from:
        - podSelector:
            matchExpressions: [{key: app, operator: In, values: [shardplan-api, shardplan-worker]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: shardplan-worker}
spec:
  podSelector:
    matchLabels: {app: shardplan-worker}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: shardplan-worker}
