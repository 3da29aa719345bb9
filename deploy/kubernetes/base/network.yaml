# Whatever is not listed here is refused. A kubelet's probes always get through.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: every-pod
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: # DNS, which may be a pod or a cache on the node.
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    - to: # The collector.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 4317}, {port: 4318}]
    - to: # Each other. The rules below say who is let in.
        - podSelector: {}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: router
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: router}
  ingress:
    - ports: [{port: 50051}, {port: 8080}]
    - from: # Prometheus.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 9464}]
  egress:
    - ports: [{port: 5432}] # The ledger's PostgreSQL, wherever it is.
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: engine
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: engine}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: router}
        - podSelector:
            matchLabels: {app.kubernetes.io/component: warmer}
      ports: [{port: 50052}]
  egress:
    - to: # Model downloads. A mirror on a private address needs a rule of its own.
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports: [{port: 443}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmer
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: warmer}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: router}
      ports: [{port: 50053}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: valkey
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: valkey}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: router}
      ports: [{port: 6379}]
