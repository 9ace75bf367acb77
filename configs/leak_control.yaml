# Does the class gap of the class-effects study survive once its data no longer leaks?
# The two data sets share their noise and windows; only the normalisation differs. class_effects_seeds.yaml
# asks the same of all eight sets.
datasets:
  zscore: {preset: amplitude_sine, normalization: zscore}
  background: {preset: amplitude_sine, normalization: background}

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
  - saliency
  - {method: integrated_gradients, baseline: fixed_uniform, n_steps: 50}
  - {method: occlusion, baseline: fixed_uniform, window: 1}

metrics:
  - {metric: auc_pr_norm, ties: linear}
  - ds_zero
  - ds_gaussian
