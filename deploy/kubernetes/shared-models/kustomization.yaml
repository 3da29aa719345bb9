# The base, with one model cache for all engines: the first downloads, and the others wait for it.
# It needs a storage class with ReadWriteMany and working file locks.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: warmlane

resources:
  - ../base
  - models.yaml

patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: engine
      spec:
        template:
          spec:
            volumes:
              - name: models
                emptyDir: null
                persistentVolumeClaim: {claimName: models}
