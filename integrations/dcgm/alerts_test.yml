# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a busy GPU with idle tensor cores fires once, after ten minutes, and stops when they work
    interval: 1m
    input_series:
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a", gpu="0", UUID="GPU-0", pod="one"}', values: 91x40 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a", gpu="0", UUID="GPU-0", pod="two"}', values: 91x40 }
      - series: DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{instance="a", gpu="0", UUID="GPU-0", pod="one"}
        values: 0.006x20 0.4x20
      - series: DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{instance="a", gpu="0", UUID="GPU-0", pod="two"}
        values: 0.006x20 0.4x20
    alert_rule_test:
      - { eval_time: 9m, alertname: GpuBusyButTensorCoresIdle, exp_alerts: [] }
      - eval_time: 11m
        alertname: GpuBusyButTensorCoresIdle
        exp_alerts: &firing
          - exp_labels: { severity: warning, instance: a, gpu: "0", UUID: GPU-0 }
            exp_annotations:
              summary: GPU 0 of a is busy, but its tensor cores are idle
              description: >-
                Utilization is over 80%, and tensor activity is 0.6%. The job may run in fp32,
                or be bound by memory or small kernels. `stepsight trigger PID` records a window that shows the cause.
      - { eval_time: 25m, alertname: GpuBusyButTensorCoresIdle, exp_alerts: [] }

  - name: the names and units of dcgm-exporter 4.9 fire too
    interval: 1m
    input_series:
      - { series: 'DCGM_FI_DEV_GPU_UTIL_RATIO{instance="a", gpu="0", UUID="GPU-0"}', values: 0.91x20 }
      - { series: 'DCGM_FI_PROF_TENSOR_UTIL_RATIO{instance="a", gpu="0", UUID="GPU-0"}', values: 0.006x20 }
    alert_rule_test:
      - { eval_time: 11m, alertname: GpuBusyButTensorCoresIdle, exp_alerts: *firing }

  - name: a well-used GPU, an idle one, one with no profiling fields and one with a blank value stay silent
    interval: 1m
    input_series:
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a", UUID="GPU-well-used"}', values: 99x20 }
      - { series: 'DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{instance="a", UUID="GPU-well-used"}', values: 0.35x20 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a", UUID="GPU-idle"}', values: 0x20 }
      - { series: 'DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{instance="a", UUID="GPU-idle"}', values: 0x20 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a", UUID="GPU-virtual"}', values: 99x20 }
      - { series: 'DCGM_FI_DEV_GPU_UTIL{instance="a", UUID="GPU-blank"}', values: 2147483634x20 }
      - { series: 'DCGM_FI_PROF_PIPE_TENSOR_ACTIVE{instance="a", UUID="GPU-blank"}', values: 0x20 }
    alert_rule_test:
      - { eval_time: 15m, alertname: GpuBusyButTensorCoresIdle, exp_alerts: [] }
