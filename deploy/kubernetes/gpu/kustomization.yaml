# The base, and workers that validate on GPUs. They need NVIDIA's device plugin.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, worker.yaml]
components: [../common]
