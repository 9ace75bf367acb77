# Baer, Grau, Zhang and Van Gorp (arXiv:2506.11790): class-dependent evaluation effects.
# docs/reports/class_effects.md says where each setting comes from.
datasets:
  - amplitude_level
  - amplitude_pulse
  - amplitude_sine
  - amplitude_trend
  - length_level
  - length_pulse
  - length_sine
  - length_trend

splits: {train: 1000, val: 300, test: 300}
models: [resnet, inception_time]
seeds: [0]

training:
  max_epochs: 100
  batch_size: 64
  learning_rate: 3e-4
  weight_decay: 1e-3
  restart_period: 16
  patience: 10
  min_delta: 1e-3

sign: abs
select: first
methods:
  - saliency
  - {method: integrated_gradients, baseline: fixed_uniform, n_steps: 50}
  - {method: occlusion, baseline: fixed_uniform, window: 1}

metrics:
  - {metric: auc_pr_norm, ties: linear}
  - ds_zero
  - ds_gaussian
