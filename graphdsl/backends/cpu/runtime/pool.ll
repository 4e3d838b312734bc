; A work-stealing scheduler, which runs a table of steps (kernel launches) in one call from Python.
;
; A step's items are divided among one queue for each thread. A thread empties its own queue and
; then steals from the others. The caller waits for the items, never for the threads, so a thread
; that is late, asleep or gone cannot block a run.

%Step = type {
  ptr,  ; 0: the kernel
  ptr,  ; 1: its arguments
  i64,  ; 2: how many items there are
  i64,  ; 3: the fewest items that are worth taking at once
  i64   ; 4: the index of the first item, which is not 0 if the step is part of a launch
}

; The padding gives each queue, and the pool's counter, its own cache lines against false sharing.
%Queue = type {
  i64,  ; 0: how many items are left, which lie just before the end
  i64,  ; 1: the end
  i64,  ; 2: the last launch that the queue's owner worked on; only the owner uses this
  [13 x i64]
}
%Pool = type {
  i64,  ; 0: how many threads there are, including the caller
  ptr,  ; 1: a function that yields the processor
  i64,  ; 2: 1 while a run is using the pool
  ptr,  ; 3: the current step
  i64,  ; 4: its grain, which is read before anything has been claimed
  ptr,  ; 5: scratch memory
  i64,  ; 6: the bytes of scratch for each thread
  i64,  ; 7: how many steps have been launched
  [8 x i64],
  i64,  ; 9: how many items are not finished
  [15 x i64],
  [0 x %Queue]  ; 11
}

; Runs `count` steps in order. If another run has the pool, this one goes ahead on its own thread.
define void @run(ptr %pool, ptr %steps, i64 %count, ptr %scratch, i64 %scratch.bytes) nounwind {
entry:
  %busy = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %attempt = cmpxchg ptr %busy, i64 0, i64 1 acquire monotonic
  %owner = extractvalue { i64, i1 } %attempt, 1
  br label %next

next:
  %number = phi i64 [ 0, %entry ], [ %following, %alone ], [ %following, %together ]
  %following = add i64 %number, 1
  %more = icmp slt i64 %number, %count
  br i1 %more, label %choose, label %finished

choose:
  %step = getelementptr %Step, ptr %steps, i64 %number
  %items.at = getelementptr %Step, ptr %step, i64 0, i32 2
  %items = load i64, ptr %items.at
  %grain.at = getelementptr %Step, ptr %step, i64 0, i32 3
  %grain = load i64, ptr %grain.at
  %large = icmp sgt i64 %items, %grain
  %shared = and i1 %large, %owner
  br i1 %shared, label %together, label %alone

alone:
  call void @do_items(ptr %step, ptr %scratch, i64 0, i64 %items, i64 0)
  br label %next

together:
  call void @publish(ptr %pool, ptr %step, i64 %items, i64 %grain, ptr %scratch, i64 %scratch.bytes)
  call i1 @work(ptr %pool, i64 0)
  call void @wait(ptr %pool)
  br label %next

finished:
  br i1 %owner, label %release, label %done

release:
  store atomic i64 0, ptr %busy release, align 8
  br label %done

done:
  ret void
}

; A worker's loop. It returns, to sleep in Python, once the pool has been idle for a little while.
define void @serve(ptr %pool, i64 %thread) nounwind {
entry:
  %busy.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  br label %look

look:
  %idle = phi i64 [ 0, %entry ], [ 0, %look ], [ %longer, %rest ]
  %found = call i1 @work(ptr %pool, i64 %thread)
  br i1 %found, label %look, label %rest

rest:
  call void @pause(ptr %pool, i64 %idle)
  %longer = add i64 %idle, 1
  %busy = load atomic i64, ptr %busy.at monotonic, align 8
  %running = icmp ne i64 %busy, 0
  %recent = icmp slt i64 %idle, 1500
  %stay = or i1 %running, %recent
  br i1 %stay, label %look, label %done

done:
  ret void
}

define internal void @publish(ptr %pool, ptr %step, i64 %items, i64 %grain, ptr %scratch, i64 %bytes) nounwind {
entry:
  %threads = load i64, ptr %pool
  %step.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  store ptr %step, ptr %step.at
  %grain.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  store atomic i64 %grain, ptr %grain.at monotonic, align 8
  %scratch.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  store ptr %scratch, ptr %scratch.at
  %bytes.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  store i64 %bytes, ptr %bytes.at
  %launch.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %previous = load i64, ptr %launch.at
  %launch = add i64 %previous, 1
  store i64 %launch, ptr %launch.at
  %unfinished = getelementptr %Pool, ptr %pool, i64 0, i32 9
  store atomic i64 %items, ptr %unfinished monotonic, align 8
  br label %deal

deal:
  %thread = phi i64 [ 0, %entry ], [ %following, %deal ]
  %begin = phi i64 [ 0, %entry ], [ %end, %deal ]
  %following = add i64 %thread, 1
  %scaled = mul i64 %items, %following
  %end = udiv i64 %scaled, %threads
  %share = sub i64 %end, %begin
  %queue = getelementptr %Pool, ptr %pool, i64 0, i32 11, i64 %thread
  %end.at = getelementptr %Queue, ptr %queue, i64 0, i32 1
  store i64 %end, ptr %end.at
  store atomic i64 %share, ptr %queue release, align 8
  %more = icmp slt i64 %following, %threads
  br i1 %more, label %deal, label %done

done:
  ret void
}

; Empties every queue, this thread's own first. Returns whether there was anything to do.
;
; The items are counted as finished only at the end, as each write to that shared counter moves its
; cache line between cores.
define internal i1 @work(ptr %pool, i64 %thread) nounwind {
entry:
  %threads = load i64, ptr %pool
  br label %look

look:
  %visited = phi i64 [ 0, %entry ], [ %visited, %take ], [ %following, %move ]
  %taken = phi i64 [ 0, %entry ], [ %total, %take ], [ %taken, %move ]
  %turn = add i64 %thread, %visited
  %victim = urem i64 %turn, %threads
  %queue = getelementptr %Pool, ptr %pool, i64 0, i32 11, i64 %victim
  %left = load atomic i64, ptr %queue monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %take, label %move

take:
  %count = call i64 @take_some(ptr %pool, ptr %queue, i64 %left, i64 %thread)
  %total = add i64 %taken, %count
  br label %look

move:
  %following = add i64 %visited, 1
  %more = icmp slt i64 %following, %threads
  br i1 %more, label %look, label %empty

empty:
  %worked = icmp ne i64 %taken, 0
  br i1 %worked, label %report, label %done

report:
  %unfinished = getelementptr %Pool, ptr %pool, i64 0, i32 9
  atomicrmw sub ptr %unfinished, i64 %taken release
  br label %done

done:
  ret i1 %worked
}

; Claims a quarter of a queue, unless another thread gets there first, and does those items.
; Returns how many it did.
define internal i64 @take_some(ptr %pool, ptr %queue, i64 %left, i64 %thread) nounwind {
entry:
  %grain.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %grain = load atomic i64, ptr %grain.at monotonic, align 8
  %quarter = lshr i64 %left, 2
  ; Nothing orders that load after the queue's, so on Arm it may give an earlier grain, or the 0
  ; that a new pool has. Any grain will do, but a claim of no items would not hold the step open.
  %least = call i64 @llvm.smax.i64(i64 %grain, i64 1)
  %wanted = call i64 @llvm.smax.i64(i64 %quarter, i64 %least)
  %count = call i64 @llvm.smin.i64(i64 %wanted, i64 %left)
  %rest = sub i64 %left, %count
  %attempt = cmpxchg ptr %queue, i64 %left, i64 %rest acquire monotonic
  %claimed = extractvalue { i64, i1 } %attempt, 1
  br i1 %claimed, label %do, label %done

do:
  ; The step cannot end while these items are unfinished, so only now is it safe to read.
  %step.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %step = load ptr, ptr %step.at
  %scratch.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %scratch = load ptr, ptr %scratch.at
  %bytes.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %bytes = load i64, ptr %bytes.at
  %offset = mul i64 %bytes, %thread
  %own = getelementptr i8, ptr %scratch, i64 %offset
  %limit.at = getelementptr %Queue, ptr %queue, i64 0, i32 1
  %limit = load i64, ptr %limit.at
  %begin = sub i64 %limit, %left
  %end = sub i64 %limit, %rest
  %launch.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %launch = load i64, ptr %launch.at
  %latest.at = getelementptr %Pool, ptr %pool, i64 0, i32 11, i64 %thread, i32 2
  %latest = load i64, ptr %latest.at
  store i64 %launch, ptr %latest.at
  %again = icmp eq i64 %latest, %launch
  %resumes = zext i1 %again to i64
  call void @do_items(ptr %step, ptr %own, i64 %begin, i64 %end, i64 %resumes)
  ret i64 %count

done:
  ret i64 0
}

define internal void @do_items(ptr %step, ptr %scratch, i64 %begin, i64 %end, i64 %resumes) nounwind {
  %kernel = load ptr, ptr %step
  %arguments.at = getelementptr %Step, ptr %step, i64 0, i32 1
  %arguments = load ptr, ptr %arguments.at
  %first.at = getelementptr %Step, ptr %step, i64 0, i32 4
  %first = load i64, ptr %first.at
  %from = add i64 %first, %begin
  %to = add i64 %first, %end
  call void %kernel(ptr %arguments, ptr %scratch, i64 %from, i64 %to, i64 %resumes)
  ret void
}

define internal void @wait(ptr %pool) nounwind {
entry:
  %unfinished.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  br label %look

look:
  %idle = phi i64 [ 0, %entry ], [ %longer, %rest ]
  %unfinished = load atomic i64, ptr %unfinished.at acquire, align 8
  %finished = icmp eq i64 %unfinished, 0
  br i1 %finished, label %done, label %rest

rest:
  call void @pause(ptr %pool, i64 %idle)
  %longer = add i64 %idle, 1
  br label %look

done:
  ret void
}

; Spins at first, which is fastest, and then yields in case the awaited thread needs this core.
define internal void @pause(ptr %pool, i64 %idle) nounwind {
entry:
  %long = icmp sgt i64 %idle, 1000
  br i1 %long, label %yield, label %done

yield:
  %function.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %function = load ptr, ptr %function.at
  call i32 %function()
  br label %done

done:
  ret void
}

declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
