# VOC → Watercolor: LPU. The paper gives no batch size or schedule, so these are LPLD's.
method: lpu
dataset_name: data/watercolor
optim: sgd
learning_rate: 0.001
num_train_epochs: 10
per_device_train_batch_size: 1
confidence_threshold: 0.8
low_threshold: 0.1
teacher_keep_rate: 0.996
teacher_update: step
