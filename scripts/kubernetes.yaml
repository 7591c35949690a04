# Two nodes of eight GPUs, as an Indexed Job. No cluster has run it: docs/running.md says how it was tested.
# Set the image, the storage class, the RDMA resource and the variables.
# For another size, change completions, parallelism, PET_NNODES and PLATFORM.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: reasoning-grpo
spec:
  accessModes: [ReadWriteMany] # the nodes must share it
  resources:
    requests:
      storage: 200Gi
---
# This gives each pod a name by which the others reach it.
apiVersion: v1
kind: Service
metadata:
  name: reasoning-grpo
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: reasoning-grpo
---
apiVersion: batch/v1
kind: Job
metadata:
  name: reasoning-grpo
spec:
  completionMode: Indexed # each pod gets its number in JOB_COMPLETION_INDEX
  completions: 2
  parallelism: 2
  backoffLimit: 0 # a run that was started again has no time to target
  template:
    spec:
      subdomain: reasoning-grpo
      restartPolicy: Never
      shareProcessNamespace: true # so that the pod's own first process reaps ended helpers
      terminationGracePeriodSeconds: 300 # for a last checkpoint
      containers:
        - name: node
          image: reasoning-grpo
          command:
            - ./run_and_time.sh
            - $(BENCHMARK)
            - system=$(SYSTEM)
            - submission.platform=$(PLATFORM)
            - output_dir=$(OUTPUT_DIR)
          env:
            - { name: BENCHMARK, value: openmath }
            - { name: SYSTEM, value: 8xh100 }
            - { name: PLATFORM, value: 2x8xh100 } # the system file would name one node
            - { name: OUTPUT_DIR, value: /results/first }
            - { name: PET_NNODES, value: "2" }
            - { name: PET_NPROC_PER_NODE, value: "8" }
            - { name: PET_MASTER_ADDR, value: reasoning-grpo-0.reasoning-grpo }
            - { name: PET_MASTER_PORT, value: "29500" }
          resources:
            limits:
              nvidia.com/gpu: "8"
              # Without an RDMA device, NCCL uses sockets. `kubectl describe node` shows your cluster's name for it.
              rdma/rdma_shared_device_a: "1"
          securityContext:
            capabilities:
              add: [IPC_LOCK] # RDMA pins the memory that it sends
          volumeMounts:
            - { name: shared, mountPath: /data, subPath: data }
            - { name: shared, mountPath: /results, subPath: results }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: shared
          persistentVolumeClaim:
            claimName: reasoning-grpo
        - name: shared-memory
          emptyDir:
            medium: Memory
            sizeLimit: 16Gi
