# Cityscapes → Foggy Cityscapes: the source model. Neither paper gives this schedule; it is that of IRG's baseline.
# LPU's tables use --architecture vgg16.
dataset_name: data/cityscapes
architecture: resnet50-c4
image_size: 600
optim: sgd
learning_rate: 0.001
lr_scheduler_type: step
warmup_steps: 1000
max_steps: 70000
per_device_train_batch_size: 1
