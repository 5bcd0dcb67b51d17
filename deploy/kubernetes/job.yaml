# Trains on 2 pods with 2 GPUs each, using the image of deploy/docker/Dockerfile. Set `image`, and:
#
#   openssl rand -hex 32 | kubectl create secret generic train --from-file=secret=/dev/stdin
#   kubectl apply -f deploy/kubernetes/job.yaml
#   kubectl logs --follow --prefix --tail=-1 --selector app=train    # once the pods have started
#
# A pod holds all the ranks of its node, since separate pods could not share memory.

# Gives the first pod the name train-0.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: train
---
# torchrun's store and NCCL admit any caller, so only the job's own pods may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels:
      app: train
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # Set both, and torchrun's --nnodes below, to the number of pods.
  completions: 2
  parallelism: 2
  # A new pod could not join the ranks that are still running, so one failure ends the job.
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: train
    spec:
      subdomain: train
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: train
          image: registry.example.com/train:1
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=2 # The same as nvidia.com/gpu below.
            - --node-rank=$(POD_INDEX)
            - --master-addr=train-0.train
            - train.py
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: ROUNDEL_SECRET
              valueFrom:
                secretKeyRef:
                  name: train
                  key: secret
            # The pod's cores, divided by its ranks.
            - name: OMP_NUM_THREADS
              value: "4"
          resources:
            requests:
              cpu: "8"
            limits:
              memory: 32Gi
              nvidia.com/gpu: 2
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        # NCCL and PyTorch's data loaders need more than a container's default of 64 MiB.
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 8Gi
