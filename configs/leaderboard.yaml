# Every built-in method at its defaults, on the two pairs of tasks that only an explanation can win.
# docs/leaderboard.md has the results.
datasets: [pulse_not_sine, sine_not_pulse, first_not_second, second_not_first]

splits: {train: 1000, val: 200, test: 200}
seeds: [0, 1, 2]
n_samples: 32

training: {max_epochs: 10}
models:
  - {model: fcn, training: {learning_rate: 0.003}}
  - {model: gru, training: {learning_rate: 0.01}}

methods:
  - saliency
  - input_x_gradient
  - smoothgrad
  - integrated_gradients
  - gradient_shap
  - deep_lift
  - deep_lift_shap
  - timing
  - guided_backprop
  - deconvolution
  - grad_cam # needs a convolution, so it has no scores for the GRU
  - occlusion
  - feature_ablation
  - feature_permutation
  - augmented_occlusion
  - shapley_value_sampling
  - kernel_shap
  - lime
  - dynamask
  - extremal_mask
  - tsr
references: true

metrics: [selectivity, auc_pr_norm, ds_zero, randomisation, runtime]
