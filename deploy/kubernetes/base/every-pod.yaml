# What all pods share: the "restricted" security standard, /tmp, and the certificate for mutual TLS.
- op: add
  path: /spec/template/spec/securityContext
  value:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    # Or each mount would open the warmer's owner-only files to the group.
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
- op: add
  path: /spec/template/spec/containers/0/securityContext
  value:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
- op: add
  path: /spec/template/spec/automountServiceAccountToken
  value: false
# A Service called warmlane-valkey, say, would fill the environment with WARMLANE_VALKEY_*.
- op: add
  path: /spec/template/spec/enableServiceLinks
  value: false
- op: add
  path: /spec/template/spec/volumes/-
  value: {name: tmp, emptyDir: {}}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: tmp, mountPath: /tmp}
- op: add
  path: /spec/template/spec/volumes/-
  value: {name: internal-tls, secret: {secretName: internal-tls, defaultMode: 0440}}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: internal-tls, mountPath: /etc/internal-tls, readOnly: true}
