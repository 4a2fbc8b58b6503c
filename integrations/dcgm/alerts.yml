groups:
  - name: stepsight
    rules:
      # The second name of each pair is dcgm-exporter 4.9's default. `max by` makes one alert of a GPU that pods share.
      # Old exporters give a huge number for a missing value, which `<= 100` leaves out.
      - alert: GpuBusyButTensorCoresIdle
        expr: |
          max by (instance, gpu, UUID, modelName) (
            avg_over_time(DCGM_FI_PROF_PIPE_TENSOR_ACTIVE[5m]) or avg_over_time(DCGM_FI_PROF_TENSOR_UTIL_RATIO[5m])
          ) < 0.05
          and on (instance, UUID) (
            (avg_over_time(DCGM_FI_DEV_GPU_UTIL[5m]) or 100 * avg_over_time(DCGM_FI_DEV_GPU_UTIL_RATIO[5m])) > 80 <= 100
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} of {{ $labels.instance }} is busy, but its tensor cores are idle
          description: >-
            Utilization is over 80%, and tensor activity is {{ $value | humanizePercentage }}. The job may run in fp32,
            or be bound by memory or small kernels. `stepsight trigger PID` records a window that shows the cause.
