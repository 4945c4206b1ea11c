# What the reference says about the things that the code names but does not describe.

# The type, and the meaning.
columns:
  row_id: [string, "The row's id. It stays the same while the row keeps its place under the input's root, even if the input moves."]
  source: [string, "The row's file, as a path under the input's root."]
  source_row: [int64, "The row's number in that file, from 0."]
  media_keys: [list of string, A hash of each picture or clip in the row. Equal keys mean equal media.]
  media_info: [list of struct, "The size, format and quality of each of them, with [`media.measure`](inputs.md#measuring-pictures)."]
  representative: [string, "The `row_id` of the first of the row's copies, in a job that [marks copies](copies.md)."]
  copies: [int64, "How many copies of the row there are, counting itself, in such a job."]
  NAME:
    - "by [task](tasks.md)"
    - The text, the winning choice, the typed value or the vectors. It is a list of these if `n` is above 1, and null if the task failed or was skipped.
  NAME_info.finish_reason: [string, "`stop`, `length` if the answer reached `max_tokens` or the end of the context, or `skipped` if the row was [not asked](tasks.md#conditions)."]
  NAME_info.prompt_tokens: [int32, "The tokens in the prompt, with its media."]
  NAME_info.completion_tokens: [int32, The tokens that the model generated.]
  NAME_info.probabilities: [map of string to double, "Each choice's probability, for a task with `choices`. They sum to 1."]
  NAME_info.text: [string, "What the model wrote, for a task with a `schema`."]
  NAME_info.mean_probability: [double, "The mean probability of a text's tokens, for a task with [`confidence`](tasks.md#confidence)."]
  NAME_info.lowest_probability: [double, "The lowest probability of a text's tokens or of a schema's values, for such a task."]
  NAME_info.confidence: [double, "The probability of each value, for such a task with a `schema`. It is nested as the answer is."]
  NAME_info.reasoning: [string, "The model's thought, for a task in which it may [think](tasks.md#thinking)."]
  NAME_info.attempts: [int32, "How many attempts were made, for a task with a [`retry`](tasks.md#retries)."]
  NAME_info.escalated: [bool, "Whether the answer is the large model's, for a task with a [`cascade`](tasks.md#cascades)."]
  NAME_info.reused_from: [string, "The `row_id` of the near copy whose answer this is, with `dedupe.near: reuse`."]
  NAME_info.error: [struct, "This task's error, with a `code` and a `message`."]
  error: [struct, "Null if every task succeeded, and otherwise the first error's [`code`](#error-codes) and `message`."]

summary:
  run_id: The run's id in the [history](failures.md#the-history-of-runs) that `mmpipe status` shows.
  shards: The shards in the whole input.
  rows: The rows in the whole input.
  rows_failed: The rows in the whole input that have an error.
  rows_new: The rows that got their result in this run, or another result than they had.
  rows_new_failed: The rows among those that have an error.
  rows_removed: The rows that [left the output](failures.md#removing-rows), or will, because they have left the input.
  files_skipped: The files and archive members in the whole input that are in no row, counted by suffix.
  media_refs: The pictures and clips in all rows of the whole input.
  media_unique: The distinct pictures and clips in the whole input.
  media_to_encode: The pictures and clips that a run would encode.
  media_scaled_down: The pictures among those that the model would get with under nine tenths of their pixels.
  media_encoded: The pictures and clips that went through the vision encoder, or in encoder mode `engine` were handed to vLLM.
  requests: The whole input's requests, one for each row, task, sample and attempt, less those that were skipped or failed at indexing.
  requests_unique: The distinct requests in the whole input.
  requests_to_generate: The requests that a run would send to the engines.
  requests_waiting: The most requests that could follow those, and that depend on answers which are not stored yet.
  tasks: >-
    For each task that has any, the whole input's rows that were `skipped`, the further attempts (`retried`), and a
    cascade's rows that stayed `cheap` or were `escalated`.
  requests_generated: The requests that the engines answered.
  requests_failed: The requests that the engines were sent and did not answer.
  requests_reused: The new rows' requests that a stored answer or another row's answer served.
  prompt_tokens: The tokens in the prompts of the requests that were generated, or would be.
  prompt_tokens_computed: The prompt tokens that were not found in a prefix cache. A plan estimates them.
  max_completion_tokens: The most tokens that a run's answers could take.
  completion_tokens: The tokens that the engines generated.
  context_length: The context that a run's longest request needs.
  estimate: >-
    With `input.sample`, the main figures scaled to all rows. A sample misses most repeats, so the work is an upper bound.
  engine: The engine's backend. It is null if there was nothing to do, and `none` if the job only embeds.
  encoder_mode: "`pool` or `engine`, or null if there was nothing to do."
  engine_loads: How many times an engine loaded the model.
  engine_idle_seconds: The most time that any engine spent with no request, between its first and its last.
  seconds: The wall time of each step. `infer` includes loading the model, and overlaps the other steps.
  busy_seconds: What each part of `infer` would take alone. The engine's figure is its requests' time divided by its capacity.
  slowest_stage: The stage that took longest, by `seconds` and `busy_seconds`. The printed summary names the setting to change.
  gpu_hours: The GPUs that the run's encoders and engines held, times the hours that they held them.
  gpu_hours_per_million_rows: The same for each million new rows, or null if the run had no GPU or no new row.
  gpu_hours_saved: What the reused requests would have taken, at this run's rate.
  cost: "`gpu_hours` times `run.gpu_hour_price`, or null without a price."
  cost_saved: The same for `gpu_hours_saved`.
  stopped: Which [cap](failures.md#cost-and-caps) ended the run before its work was done, or null.
  shards_failed: Each shard that is unreadable, is damaged or lacks a column, with the reason.
  error: Why the exit status is 1, or null. If the run stopped early, the other fields cover only what it had reached.
  output: The output's folder.

# The cause, and whether the next run retries the row.
errors:
  bad_condition: [The task's `when` fails on this row., "No"]
  bad_conversation: [The row's conversation or batch request is malformed., "No"]
  bad_embedding: [The engine got an embedding of the wrong shape or type., "No"]
  bad_prompt: ["The task's template fails on this row, or the model's chat template refuses it.", "No"]
  bad_row: ["The row cannot be parsed, or `input.filter` cannot judge it.", "No"]
  changed:
    - A row's media changed between indexing and inference, and no other copy served. This fails the shard, and is never a row's error.
    - The shard is read again
  decoder_crashed:
    - Its media killed the process that decoded it, twice.
    - Only if the signal was SIGKILL, as when memory runs out
  earlier_task_failed: [The task reads the answer of another that failed on this row., If that task is retried]
  encoder_out_of_memory: [Its media does not fit the vision encoder's GPU memory even alone., "Yes"]
  encrypted: [Its PDF cannot be opened without a password., "No"]
  engine_killed:
    - The engine kept dying on this request.
    - Only if another request had done the same and none had been answered, which points at the engine
  fetch_failed:
    - Its URL could not be downloaded.
    - After a failed connection, a time-out, or status 408, 425, 429 or 5xx
  invalid_answer: ["The answer's JSON does not fit the schema, or `max_tokens` ran out before its end.", "No"]
  missing_file: [Its file does not exist., "Yes, unless the path is invalid or names a folder"]
  no_media: ["The row's media cells are empty, or an embedding task met a row without media.", "No"]
  no_prompt: [Neither the task nor the row has a prompt., "No"]
  not_allowed: ["Its path or URL is behind a [guard](inputs.md#paths-and-urls-in-rows).", "No"]
  out_of_memory: [The request does not fit the engine's GPU memory even alone., "Yes"]
  prompt_too_long: [The prompt with its media leaves no room for an answer. The message gives both lengths., "No"]
  refused: [The engine refused the request., Only after an internal error of vLLM's]
  timeout: [The request took longer than `engine.request_timeout`., "Yes"]
  too_large: ["The row or its media is over a [limit](limits.md#limits-of-a-row).", "No"]
  too_slow: [Its page or frame took longer than `media.max_render_seconds`., Only if that happened after indexing]
  undecodable: ["Its media is broken. The message names a web page, or a PDF or video that the job does not read, for what it is.", "No"]
  unfinished_thought: [The model was still thinking when `max_tokens` ran out., "No"]
  unread_media: ["The row holds [media that was not read](inputs.md#media-that-is-missing-or-was-not-read).", "No"]
  unreadable: [The storage failed on its file., "Yes, unless the file is a picture's sidecar"]
  unsupported_media:
    - >-
      The model cannot take media of this kind or shape, or the row holds decoded pixels, a document without
      `input.pages` or a video without `media.video`.
    - "No"
  unsupported_setting: ["A batch request sets a [field that is not supported](inputs.md#prompts-in-the-data).", "No"]
