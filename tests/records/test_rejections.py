from edgeward.records.rejections import MAX_CAUSE_COUNT, RejectionCounter


def test_messages_that_differ_in_quoted_values_share_one_cause():
    rejections = RejectionCounter()
    for index in range(100):
        rejections.record_rejection(f"'{index}' is not an IP address")
    assert rejections.counts == {"is not an IP address": 100}


def test_number_of_causes_is_bounded():
    rejections = RejectionCounter()
    for index in range(100):
        rejections.record_rejection(f"cause {index}")
    assert (len(rejections.counts), rejections.rejected_count) == (MAX_CAUSE_COUNT + 1, 100)
