# Replace the repository and the images with your own.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: ensemble-operator, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/ensemble-serving.git
    targetRevision: main
    path: charts/ensemble-operator
    helm:
      valuesObject:
        image: {repository: registry.example.com/ensemble-serving}
        runtimeImage: {repository: registry.example.com/ensemble-serving-runtime}
  destination: {server: "https://kubernetes.default.svc", namespace: ensemble-system}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: photos, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/ensemble-serving.git
    targetRevision: main
    path: examples/gitops/production
  destination: {server: "https://kubernetes.default.svc", namespace: photos}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
    retry: {limit: 5}  # the first sync may come before the CRD
