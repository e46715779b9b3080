; The thread pool, and the loop over a table of calls. runtime.py fills in SPIN_HINT.
;
; A job is cut into chunks, and each thread is dealt a contiguous share, so that it meets the same
; data in one kernel after another. A thread that finishes its share takes chunks from the shares
; that follow it. A worker gives up after three empty ones in a row, so that a job's traffic between
; cores grows with their number and not with its square. The caller alone visits every share.
; A job is over when its chunks are done, whether or not every worker has woken up for it.

%Context = type { i32, i32, ptr, ptr, i64 }

; Each part has cache lines of its own.
%Job = type { i64, ptr, ptr, i64, i64, i64, [10 x i64] } ; number, task, closure, count, chunks, threads
%Tally = type { i64, i32, [29 x i32] }                   ; chunks done, status
%Control = type { i32, i32, i32, i32, [14 x i64] }       ; busy, sleepers, stop, workers, semaphore
%Share = type { i64, [15 x i64] }                        ; its end in the high half, its next chunk in the low
%Pool = type { %Job, %Tally, %Control, [0 x %Share] }

declare i32 @sem_init(ptr, i32, i32)
declare i32 @sem_post(ptr)
declare i32 @sem_wait(ptr)
declare i32 @sched_yield()

; The memory must be zero.
define void @byoc_pool_init(ptr %pool, i64 %threads) {
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 5
  store i64 %threads, ptr %threads.at
  %semaphore = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 4
  call i32 @sem_init(ptr %semaphore, i32 0, i32 0)
  ret void
}

define void @byoc_pool_stop(ptr %pool) {
  %stop.at = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 2
  store atomic i32 1, ptr %stop.at seq_cst, align 4
  call void @announce(ptr %pool)
  ret void
}

define i32 @byoc_parallel_for(ptr %context, ptr %task, ptr %closure, i64 %count) {
entry:
  %pool.at = getelementptr %Context, ptr %context, i64 0, i32 3
  %pool = load ptr, ptr %pool.at
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 5
  %threads = load i64, ptr %threads.at
  %has.workers = icmp sgt i64 %threads, 1
  %has.tasks = icmp sgt i64 %count, 1
  %can.share = and i1 %has.workers, %has.tasks
  br i1 %can.share, label %acquire, label %alone
acquire:
  %busy.at = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 0
  %busy = atomicrmw xchg ptr %busy.at, i32 1 acquire
  %is.free = icmp eq i32 %busy, 0
  br i1 %is.free, label %publish, label %alone
alone:
  %own.status = call i32 %task(ptr %closure, i64 0, i64 %count)
  ret i32 %own.status

publish:
  %most = mul i64 %threads, 16
  %is.few = icmp slt i64 %count, %most
  %chunks = select i1 %is.few, i64 %count, i64 %most
  %task.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 1
  %closure.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 2
  %count.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 3
  %chunks.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 4
  %done.at = getelementptr %Pool, ptr %pool, i64 0, i32 1, i32 0
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 1, i32 1
  store ptr %task, ptr %task.at
  store ptr %closure, ptr %closure.at
  store i64 %count, ptr %count.at
  store i64 %chunks, ptr %chunks.at
  store i64 0, ptr %done.at
  store i32 0, ptr %status.at
  br label %deal
deal:
  %thread = phi i64 [0, %publish], [%next.thread, %deal]
  %first = phi i64 [0, %publish], [%end, %deal]
  %next.thread = add i64 %thread, 1
  %scaled = mul i64 %next.thread, %chunks
  %end = udiv i64 %scaled, %threads
  %end.high = shl i64 %end, 32
  %share = or i64 %end.high, %first
  %share.at = getelementptr %Pool, ptr %pool, i64 0, i32 3, i64 %thread
  store atomic i64 %share, ptr %share.at release, align 8
  %more = icmp slt i64 %next.thread, %threads
  br i1 %more, label %deal, label %start
start:
  call void @announce(ptr %pool)
  call void @work(ptr %pool, i64 0)
  br label %wait
wait:
  %spins = phi i64 [0, %start], [%spun, %idle]
  %done = load atomic i64, ptr %done.at acquire, align 8
  %is.over = icmp eq i64 %done, %chunks
  br i1 %is.over, label %release, label %idle
idle:
  %spun = call i64 @spin(i64 %spins)
  br label %wait
release:
  %status = load i32, ptr %status.at
  store atomic i32 0, ptr %busy.at release, align 4
  ret i32 %status
}

; A worker spins for some hundred microseconds after each job, and then sleeps.
define ptr @byoc_worker(ptr %pool) {
entry:
  %sleepers.at = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 1
  %stop.at = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 2
  %workers.at = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 3
  %semaphore = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 4
  %earlier = atomicrmw add ptr %workers.at, i32 1 monotonic
  %earlier.wide = zext i32 %earlier to i64
  %self = add i64 %earlier.wide, 1
  br label %wait
wait:
  %seen = phi i64 [0, %entry], [%seen, %idle], [%seen, %doze], [%seen, %sleep], [%job, %serve]
  %spins = phi i64 [0, %entry], [%spun, %idle], [0, %doze], [0, %sleep], [0, %serve]
  %job = load atomic i64, ptr %pool acquire, align 8
  %is.new = icmp ne i64 %job, %seen
  br i1 %is.new, label %wake, label %idle
idle:
  %spun = call i64 @spin(i64 %spins)
  %is.patient = icmp ult i64 %spun, 16384
  br i1 %is.patient, label %wait, label %doze
doze:
  atomicrmw add ptr %sleepers.at, i32 1 seq_cst
  %latest = load atomic i64, ptr %pool seq_cst, align 8
  %is.quiet = icmp eq i64 %latest, %seen
  br i1 %is.quiet, label %sleep, label %wait
sleep:
  call i32 @sem_wait(ptr %semaphore)
  br label %wait
wake:
  %stop = load atomic i32, ptr %stop.at acquire, align 4
  %goes.on = icmp eq i32 %stop, 0
  br i1 %goes.on, label %serve, label %exit
serve:
  call void @work(ptr %pool, i64 %self)
  br label %wait
exit:
  ret ptr null
}

; Run the chunks of a thread's own share, and then of others. The job's fields are read only while
; holding one of its chunks: until that is reported done, the job cannot be replaced.
define internal void @work(ptr %pool, i64 %self) {
entry:
  %task.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 1
  %closure.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 2
  %count.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 3
  %chunks.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 4
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 0, i32 5
  %done.at = getelementptr %Pool, ptr %pool, i64 0, i32 1, i32 0
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 1, i32 1
  %threads = load i64, ptr %threads.at
  %is.caller = icmp eq i64 %self, 0
  %patience = select i1 %is.caller, i64 %threads, i64 3
  br label %claim
claim:
  %owner = phi i64 [%self, %entry], [%owner, %run], [%owner, %failed], [%neighbour, %peek]
  %finished = phi i64 [0, %entry], [%one.more, %run], [%one.more, %failed], [%finished, %peek]
  %share.at = getelementptr %Pool, ptr %pool, i64 0, i32 3, i64 %owner
  %share = atomicrmw add ptr %share.at, i64 1 acquire
  %chunk = and i64 %share, 4294967295
  %share.end = lshr i64 %share, 32
  %is.ours = icmp ult i64 %chunk, %share.end
  br i1 %is.ours, label %run, label %move
run:
  %task = load ptr, ptr %task.at
  %closure = load ptr, ptr %closure.at
  %count = load i64, ptr %count.at
  %chunks = load i64, ptr %chunks.at
  %begin.scaled = mul i64 %chunk, %count
  %end.scaled = add i64 %begin.scaled, %count
  %begin = udiv i64 %begin.scaled, %chunks
  %end = udiv i64 %end.scaled, %chunks
  %status = call i32 %task(ptr %closure, i64 %begin, i64 %end)
  %one.more = add i64 %finished, 1
  %ok = icmp eq i32 %status, 0
  br i1 %ok, label %claim, label %failed
failed:
  store atomic i32 %status, ptr %status.at monotonic, align 4
  br label %claim
move:
  %emptied = phi i64 [%owner, %claim], [%neighbour, %pass]
  %misses = phi i64 [0, %claim], [%more.misses, %pass]
  %following = add i64 %emptied, 1
  %wraps = icmp eq i64 %following, %threads
  %neighbour = select i1 %wraps, i64 0, i64 %following
  %is.round = icmp eq i64 %neighbour, %self
  br i1 %is.round, label %finish, label %peek
peek: ; A load leaves the line in the other cores' caches, which a failed claim would not.
  %other.at = getelementptr %Pool, ptr %pool, i64 0, i32 3, i64 %neighbour
  %other = load atomic i64, ptr %other.at monotonic, align 8
  %other.next = and i64 %other, 4294967295
  %other.end = lshr i64 %other, 32
  %has.chunks = icmp ult i64 %other.next, %other.end
  br i1 %has.chunks, label %claim, label %pass
pass:
  %more.misses = add i64 %misses, 1
  %goes.on = icmp ult i64 %more.misses, %patience
  br i1 %goes.on, label %move, label %finish
finish:
  %was.idle = icmp eq i64 %finished, 0
  br i1 %was.idle, label %exit, label %report
report:
  atomicrmw add ptr %done.at, i64 %finished release
  br label %exit
exit:
  ret void
}

define internal void @announce(ptr %pool) {
entry:
  %sleepers.at = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 1
  %semaphore = getelementptr %Pool, ptr %pool, i64 0, i32 2, i32 4
  atomicrmw add ptr %pool, i64 1 seq_cst
  %sleepers = atomicrmw xchg ptr %sleepers.at, i32 0 seq_cst
  br label %test
test:
  %left = phi i32 [%sleepers, %entry], [%fewer, %post]
  %any = icmp sgt i32 %left, 0
  br i1 %any, label %post, label %exit
post:
  call i32 @sem_post(ptr %semaphore)
  %fewer = sub i32 %left, 1
  br label %test
exit:
  ret void
}

; One turn of a wait. It offers the core now and then, as threads may outnumber cores.
define internal i64 @spin(i64 %spins) {
entry:
  call void SPIN_HINT
  %spun = add i64 %spins, 1
  %phase = and i64 %spun, 255
  %is.due = icmp eq i64 %phase, 0
  br i1 %is.due, label %yield, label %exit
yield:
  call i32 @sched_yield()
  br label %exit
exit:
  ret i64 %spun
}
