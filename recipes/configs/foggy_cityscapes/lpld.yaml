# Cityscapes → Foggy Cityscapes: LPLD, as its published code runs it.
method: lpld
dataset_name: data/foggy_cityscapes
optim: sgd
learning_rate: 0.001
num_train_epochs: 10
per_device_train_batch_size: 1
seed: 1000
confidence_threshold: 0.7
teacher_keep_rate: 0.75
teacher_update: epoch
max_teacher_interval: 0
