"""Runs a kernel's passes over many weights, on several threads, without Python's lock.

Threads are started for each pass and end with it, so two steps may run at once, and a forked
process inherits nothing that is half in use. A backend whose own threads spin between its
operations lends those instead, since new ones would have to compete with them.
"""

import ctypes

from keras_optim.kernels.cpu.native import (
    c_function,
    call,
    double,
    int32,
    provide,
    set_double,
    set_int32,
    set_single,
    set_word,
    symbol,
    take_next,
    word,
)

# A schedule is an array of int64 that says what to run. It starts with these fields.
KERNEL, THREADS, POOL, PASSES, SUMS, RESULTS, OPERANDS, WEIGHTS, TASKS = range(9)
SCALAR_BYTES, TABLE_WIDTH, LANES, TASK_BLOCKS, VARIABLES, FIELDS = range(9, 15)
# Then come these fields for each operand. `PER_BLOCK` is 0 for one that repeats.
FIRST_BUFFER, BUFFER_STEP, STRIDE, ITEM_BYTES, PER_BLOCK, IS_WRITTEN, INNER, COUNT = range(8)
OPERAND_FIELDS = 8
# Then come each weight's first task, each weight's size, each weight's column in the table, and
# last the bytes of each buffer and of the results.

# What the threads of one pass share.
_SCHEDULE, _BUFFERS, _SETTINGS, _TOTALS, _PARTIALS, _FUNCTION, _NEXT_TASK = range(7)
#: Room for the last, incomplete block of one operand.
_SPARE_BYTES = 256

#: The start of a linked list of kernels: the next entry, the kernel's number, and its passes.
kernels = (ctypes.c_int64 * 1)()
provide("kernels", kernels)
_UNKNOWN = ctypes.create_string_buffer(
    b"This step was compiled for a kernel of keras-optim that this process does not have. To move "
    b"a step between processes, create the optimizer with `fused=False`."
)
provide("unknown_kernel", _UNKNOWN)


@c_function(6)
def _gather(target: int, source: int, record: int, start: int, live: int, lanes: int) -> int:
    """Collect a repeating operand's values for a block that runs over the end of a row."""
    inner, count = word(record, INNER), word(record, COUNT)
    within, index = start % inner, start // inner % count
    for lane in range(lanes):
        if word(record, ITEM_BYTES) == 8:
            set_word(target, lane, word(source, index))
        else:
            set_int32(target, lane, int32(source, index))
        within += lane + 1 < live
        if within == inner:
            within, index = 0, index + 1 if index + 1 < count else 0
    return 0


provide("gather", _gather.address)


@c_function(1)
def _work(shared: int) -> int:
    """Take tasks until none is left. A task is a stretch of one weight."""
    schedule = word(shared, _SCHEDULE)
    operands, weights = word(schedule, OPERANDS), word(schedule, WEIGHTS)
    lanes, sums = word(schedule, LANES), word(schedule, SUMS)
    records = schedule + 8 * FIELDS
    first_tasks = records + 8 * OPERAND_FIELDS * operands
    sizes, columns = first_tasks + 8 * weights, first_tasks + 16 * weights
    addresses = call(symbol("calloc"), (operands, 16 + _SPARE_BYTES))
    spares = addresses + 8 * operands

    weight = 0
    while True:
        task = take_next(shared + 8 * _NEXT_TASK)
        if task >= word(schedule, TASKS):
            break
        while weight + 1 < weights and word(first_tasks, weight + 1) <= task:
            weight += 1
        first = (task - word(first_tasks, weight)) * word(schedule, TASK_BLOCKS)
        count = min(word(sizes, weight) - first * lanes, word(schedule, TASK_BLOCKS) * lanes)
        blocks, rest = count // lanes, count % lanes
        others = (
            records,
            word(sizes, weight),
            word(shared, _SETTINGS) + word(columns, weight) * word(schedule, SCALAR_BYTES),
            word(schedule, TABLE_WIDTH),
            word(shared, _TOTALS) + 8 * sums * weight,
            word(shared, _PARTIALS) + 8 * sums * task,
        )
        for operand in range(operands):
            record = records + 8 * OPERAND_FIELDS * operand
            buffer = word(record, FIRST_BUFFER) + weight * word(record, BUFFER_STEP)
            start = word(word(shared, _BUFFERS), buffer) + weight * word(record, STRIDE)
            skipped = first * word(record, PER_BLOCK) * word(record, ITEM_BYTES)
            set_word(addresses, operand, start + skipped)
        if blocks:
            call(word(shared, _FUNCTION), (addresses, blocks, first, lanes, *others))
        if not rest:
            continue
        # The loop moves whole blocks, so it gets a copy of the last one. The copy is filled up
        # with its last value, which leaves a block's maximum as it is.
        for is_back in range(2):
            for operand in range(operands):
                record = records + 8 * OPERAND_FIELDS * operand
                item, per_block = word(record, ITEM_BYTES), word(record, PER_BLOCK)
                own = word(addresses, operand) + blocks * per_block * item
                spare = addresses + 16 * operands + _SPARE_BYTES * operand
                used = min(rest, per_block) * item
                set_word(spares, operand, spare if per_block else own)
                if not is_back:
                    call(symbol("memcpy"), (spare, own, used))
                    while used < per_block * item:
                        copied = min(used - (rest - 1) * item, per_block * item - used)
                        call(symbol("memcpy"), (spare + used, spare + (rest - 1) * item, copied))
                        used += copied
                elif word(record, IS_WRITTEN):
                    call(symbol("memcpy"), (own, spare, used))
            if not is_back:
                call(word(shared, _FUNCTION), (spares, 1, first + blocks, rest, *others))
    call(symbol("free"), (addresses,))
    return 0


provide("work", _work.address)


@c_function(4)
def launch(schedule: int, buffers: int, settings: int, results: int) -> int:
    """`buffers` has the address of each. Returns 1 if this process has no such kernel."""
    kernel = word(symbol("kernels"), 0)
    while kernel and word(kernel, 1) != word(schedule, KERNEL):
        kernel = word(kernel, 0)
    if not kernel:
        return 1
    sums, weights, tasks = word(schedule, SUMS), word(schedule, WEIGHTS), word(schedule, TASKS)
    helpers, pool = word(schedule, THREADS) - 1, word(schedule, POOL)
    shared = call(symbol("calloc"), (_NEXT_TASK + 1 + helpers + sums * (weights + tasks), 8))
    threads = shared + 8 * (_NEXT_TASK + 1)
    totals = threads + 8 * helpers
    partials = totals + 8 * sums * weights
    given = (schedule, buffers, settings, totals, partials)
    for field in range(_FUNCTION):
        set_word(shared, field, given[field])

    first_tasks = schedule + 8 * (FIELDS + OPERAND_FIELDS * word(schedule, OPERANDS))
    for number in range(word(schedule, PASSES)):
        set_word(shared, _FUNCTION, word(kernel, 2 + number))
        set_word(shared, _NEXT_TASK, 0)
        for thread in range(0 if pool else helpers):
            set_word(threads, thread, call(symbol("start_thread"), (symbol("work"), shared)))
        if pool and helpers:
            call(pool, (symbol("work"), shared, 1 + helpers, 0))
        else:
            call(symbol("work"), (shared,))
        for thread in range(helpers):
            if word(threads, thread):
                call(symbol("join_thread"), (word(threads, thread),))
        # Added up in the tasks' order, so that a sum does not depend on the threads.
        for index in range(sums * weights):
            weight, total = index // sums, 0.0
            stop = word(first_tasks, weight + 1) if weight + 1 < weights else tasks
            for task in range(word(first_tasks, weight), stop):
                total += double(partials, task * sums + index % sums)
            set_double(totals, index, total)

    for index in range(word(schedule, RESULTS) * weights):
        total = double(totals, index % weights * sums + index // weights)
        if word(schedule, SCALAR_BYTES) == 8:
            set_double(results, index, total)
        else:
            set_single(results, index, total)
    call(symbol("free"), (shared,))
    return 0


provide("launch", launch.address)
