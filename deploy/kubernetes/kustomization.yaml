apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
images:
  - name: bandit-worker
    newName: registry.example.com/bandit-worker # where you pushed it
    newTag: 0.1.0
configMapGenerator:
  - name: bandit-worker
    files:
      - bandit.toml
generatorOptions:
  disableNameSuffixHash: true # the workers follow changes to the file, without a restart
