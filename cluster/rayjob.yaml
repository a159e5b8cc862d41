# A run on Kubernetes, with KubeRay 1.7:  kubectl apply -f cluster/rayjob.yaml
# Change the image (built from cluster/Dockerfile), the config and the bucket. The service account
# must be allowed to use the bucket: workers read logs and write rollouts there.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distampi
spec:
  entrypoint: distampi solve configs/replacement.toml --out s3://my-bucket/replacement
  # If the head is lost, KubeRay starts a new cluster, and the same command resumes from `out`.
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay makes the token, and hands it to the pods as a Secret
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # the head's cores are for the coordinator
      template:
        spec:
          serviceAccountName: &account distampi
          containers:
            - name: head
              image: &image registry.example.com/distampi:0.4.0
              resources:
                requests: &head {cpu: "4", memory: 16Gi}
                limits: *head
    workerGroupSpecs:
      - groupName: workers  # these may run on pre-emptible nodes
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: *account
            containers:
              - name: worker
                image: *image
                resources:
                  requests: &worker {cpu: "8", memory: 16Gi}
                  limits: *worker
