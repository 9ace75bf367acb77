# Every built-in method, at its defaults and tuned, on two pairs of tasks that only an explanation
# can win. docs/reports/leaderboard.md has the results.
published: published/leaderboard.tar.xz

datasets: [pulse_not_sine, sine_not_pulse, first_not_second, second_not_first]

splits: {train: 1000, val: 200, test: 200}
seeds: [0, 1, 2]
n_samples: 32
n_tuning_samples: 8
n_donors: 2

training: {max_epochs: 10}
models:
  - {model: fcn, training: {learning_rate: 0.003}}
  - {model: gru, training: {learning_rate: 0.01}}

anchors:
  - &signs {sign: [abs, positive, signed]}
  - &baselines {baseline: [zero, typical], sign: [abs, signed]}
  - &segments {baseline: [zero, typical], segment: [8, 15]}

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
  - halving
  - dynamask
  - extremal_mask
  - tsr
  # Each tries three or four settings.
  - saliency_tuned: {method: saliency, tune: *signs}
    input_x_gradient_tuned: {method: input_x_gradient, tune: *signs}
    # Its authors recommend 10% to 20% of the range, which is about 7 here.
    smoothgrad_tuned: {method: smoothgrad, tune: {stdevs: [0.1, 0.25, 0.7, 1.4]}}
    integrated_gradients_tuned: {method: integrated_gradients, tune: *baselines}
    gradient_shap_tuned: {method: gradient_shap, tune: *baselines}
    deep_lift_tuned: {method: deep_lift, tune: *baselines}
    deep_lift_shap_tuned: {method: deep_lift_shap, tune: *baselines}
    timing_tuned:
      method: timing
      tune:
        - {baseline: [zero, typical]}
        - {baseline: [zero, typical], n_segments: 5, min_length: 10, max_length: 100} # its authors'
    guided_backprop_tuned: {method: guided_backprop, tune: *signs}
    deconvolution_tuned: {method: deconvolution, tune: *signs}
    grad_cam_tuned: {method: grad_cam, tune: *signs}
    occlusion_tuned: {method: occlusion, tune: {baseline: [zero, typical], window: [10, 15]}}
    feature_ablation_tuned:
      {method: feature_ablation, tune: {baseline: [zero, typical], segment: [1, 15]}}
    feature_permutation_tuned: {method: feature_permutation, tune: {segment: [1, 4, 8, 15]}}
    augmented_occlusion_tuned:
      method: augmented_occlusion
      tune:
        - {window: [1, 8, 15]}
        - {n_samples: 10} # its authors'
    shapley_value_sampling_tuned: {method: shapley_value_sampling, tune: *segments}
    kernel_shap_tuned: {method: kernel_shap, tune: *segments}
    lime_tuned: {method: lime, tune: *segments}
    halving_tuned: {method: halving, tune: *baselines}
    # To save time, the two masks take a quarter of their 500 steps, at four times the rate.
    dynamask_tuned:
      method: dynamask
      n_steps: 125
      tune:
        - {area: [0.1, 0.25], learning_rate: 0.4}
        - {area: 0.1, learning_rate: 0.4, perturbation: baseline, baseline: typical}
        # Its authors' for a classifier, with the middle one of their areas.
        - {area: 0.3, learning_rate: 1, momentum: 1, perturbation: blur, sigma: 1,
           size_weight: 0.1, smoothness: 1}
    extremal_mask_tuned:
      method: extremal_mask
      n_steps: 125
      learning_rate: 0.04
      tune: {baseline: [zero, typical], loss: [log, mse]}
    tsr_tuned: {method: tsr, tune: {of: [saliency, input_x_gradient, deep_lift]}}
references: true

metrics: [selectivity, auc_pr_norm, faithfulness, runtime]
