import progress
import tensorflow as tf


def train():
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        weight = tf.Variable(0.0, aggregation=tf.VariableAggregation.MEAN)
    update = tf.function(lambda: strategy.run(lambda: weight.assign_add(0.01 * (3 - weight))))
    for step in range(1, progress.STEPS + 1):
        update()
        progress.stepped(step, weight.numpy())


if __name__ == "__main__":
    train()
