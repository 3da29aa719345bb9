# Needs Kubernetes 1.30 or newer, and the secrets of deploy/make-secrets. See docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: warmlane

labels:
  - pairs:
      app.kubernetes.io/name: warmlane
    includeSelectors: true

resources:
  - namespace.yaml
  - router.yaml
  - engine.yaml
  - warmer.yaml
  - valkey.yaml
  - network.yaml

patches:
  - path: every-pod.yaml
    target:
      kind: Deployment|StatefulSet

images:
  - name: warmlane
    newTag: 0.1.0

configMapGenerator:
  - name: config
    files: [warmlane.toml]
    # Under a steady name an edit reaches the running pods, which reload it.
    options:
      disableNameSuffixHash: true
  - name: telemetry
    envs: [telemetry.env]
  - name: valkey
    files: [valkey.conf]
