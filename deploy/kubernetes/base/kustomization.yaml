# Needs a Secret named shardplan, with the keys redis-password and api-keys.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [redis.yaml, api.yaml, worker.yaml, network.yaml]
configMapGenerator:
  - name: shardplan-settings
    literals:
      - SHARDPLAN_MAX_JOB_SECONDS=1800
      - SHARDPLAN_DRAIN_SECONDS=45
components: [../common]
