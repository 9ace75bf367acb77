# Do the class gaps of Baer et al. survive other seeds, the other baseline, and data that does not leak?
# docs/reports/class_effects.md has the answer, and says where each setting comes from.
anchors:
  - &both {normalization: "${normalization}", vary: {normalization: [zscore, background]}}

datasets:
  amplitude_level: {preset: amplitude_level, <<: *both}
  amplitude_pulse: {preset: amplitude_pulse, <<: *both}
  amplitude_sine: {preset: amplitude_sine, <<: *both}
  amplitude_trend: {preset: amplitude_trend, <<: *both}
  length_level: {preset: length_level, <<: *both}
  length_pulse: {preset: length_pulse, <<: *both}
  length_sine: {preset: length_sine, <<: *both}
  length_trend: {preset: length_trend, <<: *both}

splits: {train: 1000, val: 300, test: 300}
models: [resnet]
seeds: [0, 1, 2]
n_samples: 100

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
  saliency: saliency
  integrated_gradients/zero: {method: integrated_gradients, baseline: zero, n_steps: 50}
  integrated_gradients/fixed_uniform: {method: integrated_gradients, baseline: fixed_uniform, n_steps: 50}
  occlusion/zero: {method: occlusion, baseline: zero, window: 1}
  occlusion/fixed_uniform: {method: occlusion, baseline: fixed_uniform, window: 1}
references: true

metrics:
  - {metric: auc_pr_norm, ties: linear}
  - ds_zero
  - ds_gaussian
