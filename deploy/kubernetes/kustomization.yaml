apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: milmd
resources: [cluster.yaml, network-policy.yaml, job.yaml]
patches:
  - path: pod.yaml
    target: {kind: Deployment|Job}
images:
  - name: milmd
    newName: milmd # the name that you pushed the image under
    newTag: 0.3.0
